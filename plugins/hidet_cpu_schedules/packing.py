"""The layout in which the micro-kernel reads its right operand."""

from hidet_core import Operator, Task, Tensor, compute, input_like
from hidet_core.ir import Dim, Expr, bfloat16, ceil_div, float16, float32, if_then_else, int8, logical_and, simplify
from hidet_cpu_schedules.encoding import FLOAT32, Encoding
from hidet_ops.transform import CastOp

WIDENED_IN_REGISTERS = (float16, bfloat16, int8)


class PackOp(Operator):
    """[..., depth, columns] as [..., panels, lines, line], padded with zeros.

    It is a plain formula: on a weight it runs once, in the prepare plan, and otherwise it fuses with the transposes
    before it.
    """

    def __init__(self, matrix: Tensor, width: int, encoding: Encoding) -> None:
        x, steps = input_like(matrix, "matrix"), encoding.steps
        *batch, depth, columns = x.shape

        def element(*indices: Expr) -> Expr:
            *outer, panel, line, j = indices

            def read(k: Dim, place: Expr) -> Expr:
                column = panel * width + place
                return if_then_else(simplify(logical_and(k < depth, column < columns)), x[*outer, k, column], 0)

            if encoding.nibbles:
                return read(line, j) & 15 | read(line, j + width // 2) << 4  # type: ignore[no-any-return]
            return read(line * steps + j % steps, j // steps)

        shape = [*batch, ceil_div(columns, width), ceil_div(depth, steps), encoding.line(width)]
        attributes = {"width": width, "encoding": encoding}
        super().__init__([matrix], attributes, Task("pack", [x], [compute("panels", shape, element)]))


def pack(matrix: Tensor, width: int, encoding: Encoding = FLOAT32) -> Tensor:
    return PackOp(matrix.astype(encoding.b), width, encoding).outputs[0]


def as_stored(w: Tensor) -> Tensor:
    """A float operand in the type in which to keep it: a weight stays narrow, even if the model widens it."""
    source = w.op.inputs[0] if isinstance(w.op, CastOp) and w.dtype is float32 else w
    return source if source.dtype in WIDENED_IN_REGISTERS else w.astype(float32)
