"""Sorting. Equal elements keep their order, and NaN counts as the largest."""

from hidet_core import Guards, Operator, Task, Tensor, input_like, sort
from hidet_core.ir import Dim, as_dim, as_expr
from hidet_ops._arguments import axis_of, of_rank
from hidet_ops.transform.slicing import gather_elements

__all__ = ["ArgsortOp", "ArgsortRowsOp"]


class ArgsortOp(Operator):
    """With a `count`, only that many of the first positions."""

    def __init__(self, x: Tensor, dim: int = -1, descending: bool = False, count: Dim | None = None) -> None:
        node, guards = input_like(x, "x"), Guards()
        dim, descending = axis_of(dim, node.ndim), bool(descending)
        if count is not None:
            count, size = as_dim(count), node.shape[dim]
            fits = (as_expr(count) >= 0) & (as_expr(count) <= size)
            guards.require(fits, f"the top {count} elements must lie within the axis {dim} of size {size}")
        y = sort("y", node.shape, lambda *i: node[i], dim, descending=descending, count=count)
        attributes = {"dim": dim, "descending": descending, "count": count}
        super().__init__([x], attributes, Task("argsort", [node], [y], guards=guards))


class ArgsortRowsOp(Operator):
    """The order of a matrix's rows, as words are ordered."""

    def __init__(self, x: Tensor) -> None:
        node = input_like(of_rank(x, 2, "sorting rows"), "x")
        y = sort("y", node.shape[:1], lambda *i: node[i], 0, columns=node.shape[1])
        super().__init__([x], {}, Task("argsort_rows", [node], [y]))


def argsort(x: Tensor, dim: int = -1, descending: bool = False) -> Tensor:
    """The int64 indices that sort `x` along `dim`. Equal elements keep their order, and NaN counts as the largest."""
    return ArgsortOp(x, dim, descending).outputs[0]


def topk(x: Tensor, k: Dim, dim: int = -1, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along `dim`, in order, and their indices. `k` may be symbolic."""
    indices = ArgsortOp(x, dim, largest, k).outputs[0]
    return gather_elements(x, indices, dim), indices
