"""Reading the bits of one type as another."""

from hidet_core import HidetTypeError, Operator, Task, Tensor, compute, data_type, input_like
from hidet_core.ir import Call, DTypeLike, Expr, cast

__all__ = ["BitcastOp"]


class BitcastOp(Operator):
    """The two types are equally wide. A boolean is the byte 0 or 1, and any other byte is true."""

    def __init__(self, x: Tensor, dtype: DTypeLike) -> None:
        node, kind = input_like(x, "x"), data_type(dtype)
        if kind.nbytes != node.dtype.nbytes:
            raise HidetTypeError(f"{node.dtype} and {kind} do not have the same width")

        def element(*i: Expr) -> Expr:
            same_value = kind is node.dtype or not (kind.is_float() or node.dtype.is_float())
            return cast(node[i], kind) if same_value else Call("bitcast", (node[i],), kind)

        super().__init__([x], {"dtype": kind}, Task("bitcast", [node], [compute("y", node.shape, element)]))
