"""Sorting by counting: an element's rank is the number that come before it. The work is the square of the length."""

from hidet_core import Operator, Task, Tensor, compute, input_like, reduce
from hidet_core.ir import Expr, cast, int64, primitives
from hidet_ops._arguments import axis_of, replaced
from hidet_ops.transform.scattering import LastWriterOp

__all__ = ["RankOp", "argsort"]


class RankOp(Operator):
    """The position of each element once `attrs["dim"]` is sorted."""

    def __init__(self, x: Tensor, dim: int, descending: bool = False) -> None:
        node = input_like(x, "x")
        dim, descending = axis_of(dim, node.ndim), bool(descending)

        def less(a: Expr, b: Expr) -> Expr:
            a, b = (b, a) if descending else (a, b)
            return cast((a < b) | (primitives.isnan(b) & ~primitives.isnan(a)), "bool")

        def rank(*i: Expr) -> Expr:
            def precedes(k: Expr) -> Expr:
                other = node[replaced(i, dim, k)]
                return cast(less(other, node[i]) | ((k < i[dim]) & ~less(node[i], other)), int64)

            return reduce([node.shape[dim]], precedes, "sum")

        task = Task("rank", [node], [compute("y", node.shape, rank)])
        super().__init__([x], {"dim": dim, "descending": descending}, task)


def argsort(x: Tensor, dim: int = -1, descending: bool = False) -> Tensor:
    """The int64 indices that sort `x` along `dim`. Equal elements keep their order, and NaN counts as the largest."""
    ranks = RankOp(x, dim, descending)
    return LastWriterOp(ranks.outputs[0], x.shape[ranks.attrs["dim"]], ranks.attrs["dim"]).outputs[0]
