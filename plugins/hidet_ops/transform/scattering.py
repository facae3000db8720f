"""Operators that replace some of a tensor's elements.

A definition says where each element of its result comes from, so a scatter is written as a search: each place looks
through the indices for those that name it. No two threads write one element, and duplicates have a fixed order.
"""

from collections.abc import Sequence

from hidet_core import Guards, Operator, Task, Tensor, TensorNode, compute, input_like, reduce
from hidet_core.ir import (
    Dim,
    Expr,
    Failure,
    as_dim,
    as_expr,
    broadcast_indices,
    cast,
    combine,
    fail,
    identity,
    if_then_else,
    int64,
    primitives,
    select,
    simplify,
)
from hidet_ops._arguments import axis_of, integer, one_of, replaced
from hidet_ops._indexing import broadcast_load, index_input, position_of, slice_range
from hidet_ops.create import assume
from hidet_ops.transform.rearrange import broadcast


def _names(indices: TensorNode, place: Sequence[Expr], axis: int, k: Expr, size: Dim) -> Expr:
    """Whether index number `k` along `axis` names `place`."""
    position = position_of(indices[replaced(broadcast_indices(place, indices.shape), axis, k)], size)
    checked = if_then_else((position >= 0) & (position < size), position, fail(Failure.INDEX_OUT_OF_RANGE, int64))
    return as_expr(checked == place[axis])


class LastWriterOp(Operator):
    """For each of `size` places along `axis`, the number of the last index that names it, or -1."""

    def __init__(self, indices: Tensor, size: Dim, axis: int) -> None:
        node = index_input(indices)

        def element(*i: Expr) -> Expr:
            last = reduce([node.shape[axis]], lambda k: select(_names(node, i, axis, k, size), k, -1), "max")
            return primitives.max(last, -1)

        y = compute("y", replaced(node.shape, axis, size), element)
        super().__init__([indices], {"size": size, "axis": axis}, Task("last_writer", [node], [y]))


class OverwriteOp(Operator):
    """The second half of a scatter. It reads `data` only where it writes, so it can work in place."""

    def __init__(self, data: Tensor, writers: Tensor, updates: Tensor, axis: int) -> None:
        x, chosen, new = input_like(data, "data"), input_like(writers, "writers"), input_like(updates, "updates")

        def element(*i: Expr) -> Expr:
            writer = broadcast_load(chosen, i)
            return if_then_else(writer >= 0, cast(new[replaced(i, axis, writer)], x.dtype), x[i])

        task = Task("overwrite", [x, chosen, new], [compute("y", x.shape, element)])
        super().__init__([data, writers, updates], {"axis": axis}, task)


class ScatterReduceOp(Operator):
    def __init__(self, data: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str) -> None:
        x, chosen, new = input_like(data, "data"), index_input(indices), input_like(updates, "updates")

        def element(*i: Expr) -> Expr:
            def term(k: Expr) -> Expr:
                named = _names(chosen, i, axis, k, x.shape[axis])
                return select(named, cast(new[replaced(i, axis, k)], x.dtype), identity(kind, x.dtype))

            return combine(kind, x[i], reduce([new.shape[axis]], term, kind))

        kind = {"sum": "or", "prod": "and"}.get(reduction, reduction) if x.dtype.is_boolean() else reduction
        task = Task("scatter", [x, chosen, new], [compute("y", x.shape, element)])
        super().__init__([data, indices, updates], {"axis": axis, "reduction": reduction}, task)


def _stretched(updates: Tensor, shape: Sequence[Dim]) -> Tensor:
    return updates if input_like(updates, "updates").shape == tuple(shape) else broadcast(updates, shape)


def scatter(data: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str | None = None) -> Tensor:
    """The inverse of `gather_elements`: `data`, with each of `updates` put where its index says along `axis`.

    `indices` has the rank of `data`. It and `updates` broadcast along the other axes. Of several updates to one place
    the last wins, unless `reduction` is "sum", "prod", "max" or "min", which combine them all with what is there.
    The work is the length of the axis times the number of indices.
    """
    x, chosen, guards = input_like(data, "data"), index_input(indices), Guards()
    axis = axis_of(axis, x.ndim)
    reason = f"the indices {list(chosen.shape)} must broadcast to {list(x.shape)} along every axis but {axis}"
    guards.require(chosen.ndim == x.ndim, reason)
    for size, wanted in zip(replaced(chosen.shape, axis), replaced(x.shape, axis), strict=True):
        if size != 1:
            guards.unify(size, wanted, reason)
    count = chosen.shape[axis]
    guards.require((as_expr(x.shape[axis]) > 0) | (as_expr(count) == 0), f"no index fits the empty axis {axis}")
    data, updates = assume(data, guards), _stretched(updates, replaced(x.shape, axis, count))
    if reduction is not None:
        kind = one_of(reduction, ("sum", "prod", "max", "min"), "reduction")
        return ScatterReduceOp(data, indices, updates, axis, kind).outputs[0]
    return OverwriteOp(data, LastWriterOp(indices, x.shape[axis], axis).outputs[0], updates, axis).outputs[0]


class SliceScatterOp(Operator):
    """`updates` has the slice's shape."""

    def __init__(self, data: Tensor, updates: Tensor, axis: int, first: Dim, step: int) -> None:
        x, new = input_like(data, "data"), input_like(updates, "updates")

        def element(*i: Expr) -> Expr:
            distance = i[axis] - first
            inside = simplify((distance >= 0) & (distance % step == 0) & (distance // step < new.shape[axis]))
            if new.shape[axis] == 0:
                return x[i]
            return if_then_else(inside, cast(new[replaced(i, axis, simplify(distance // step))], x.dtype), x[i])

        task = Task("slice_scatter", [x, new], [compute("y", x.shape, element)])
        super().__init__([data, updates], {"axis": axis, "first": first, "step": step}, task)


def slice_scatter(
    data: Tensor, updates: Tensor, axis: int = 0, start: Dim | None = None, end: Dim | None = None, step: int = 1
) -> Tensor:
    """`data`, with `updates` in place of its `[start:end:step]` along `axis`. The step is positive."""
    axis, step = axis_of(axis, input_like(data, "data").ndim), integer(step, "the step of a slice")
    Guards().require(step > 0, f"the step of slice_scatter must be positive, not {step}")
    low, high = (None if bound is None else as_dim(bound) for bound in (start, end))
    first, length = slice_range(low, high, step, data.shape[axis])
    return SliceScatterOp(data, _stretched(updates, replaced(data.shape, axis, length)), axis, first, step).outputs[0]
