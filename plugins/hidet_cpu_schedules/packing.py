"""The layout in which the micro-kernel reads its right operand."""

from hidet_core import Operator, Task, Tensor, compute, input_like
from hidet_core.ir import Expr, ceil_div, if_then_else, simplify


class PackOp(Operator):
    """[..., depth, columns] as [..., panels, depth, width], padded with zeros.

    It is a plain formula: on a weight it runs once, in the prepare plan, and otherwise it fuses with the transposes
    before it.
    """

    def __init__(self, matrix: Tensor, width: int) -> None:
        x = input_like(matrix, "matrix")
        *batch, depth, columns = x.shape

        def element(*indices: Expr) -> Expr:
            *outer, panel, k, j = indices
            column = panel * width + j
            return if_then_else(simplify(column < columns), x[*outer, k, column], 0)

        panels = compute("panels", [*batch, ceil_div(columns, width), depth, width], element)
        super().__init__([matrix], {"width": width}, Task("pack", [x], [panels]))


def pack(matrix: Tensor, width: int) -> Tensor:
    return PackOp(matrix, width).outputs[0]
