"""Operators that replace some of a tensor's elements. Where nothing else needs the old ones, they work in place."""

from collections.abc import Callable, Sequence

from hidet_core import Guards, HidetValueError, Operator, Task, Tensor, TensorNode, input_like
from hidet_core import scatter as scatter_compute
from hidet_core.ir import Dim, Expr, ExprLike, as_dim
from hidet_ops._arguments import axis_of, integer, one_of, replaced
from hidet_ops._indexing import broadcast_load, index_input, position_of, slice_range
from hidet_ops.transform.rearrange import broadcast


def _scattered(
    x: TensorNode, new: TensorNode, target: Callable[..., Sequence[ExprLike]], reduction: str | None
) -> TensorNode:
    kind = "replace" if reduction is None else one_of(reduction, ("sum", "prod", "max", "min"), "reduction")
    if x.dtype.is_boolean():
        kind = {"sum": "max", "prod": "min"}.get(kind, kind)
    return scatter_compute("y", x, new.shape, target, lambda *point: new[point], kind)


def _stretched(updates: Tensor, shape: Sequence[Dim]) -> Tensor:
    return updates if input_like(updates, "updates").shape == tuple(shape) else broadcast(updates, shape)


class ScatterOp(Operator):
    """`indices` broadcast to `updates`, which may be smaller than `data` along any axis."""

    def __init__(self, data: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: str | None = None) -> None:
        x, chosen, new, guards = (
            input_like(data, "data"),
            index_input(indices),
            input_like(updates, "updates"),
            Guards(),
        )
        axis = axis_of(axis, x.ndim)
        reason = f"the indices {list(chosen.shape)} must broadcast to the updates {list(new.shape)}"
        guards.require(chosen.ndim == new.ndim, reason)
        for size, wanted in zip(chosen.shape, new.shape, strict=True):
            if size != 1:
                guards.unify(size, wanted, reason)
        reason = f"the updates {list(new.shape)} must fit in {list(x.shape)} along every axis but {axis}"
        guards.require(new.ndim == x.ndim, reason)
        for wanted, size in zip(replaced(new.shape, axis), replaced(x.shape, axis), strict=True):
            guards.require(wanted <= size, reason)

        def target(*point: Expr) -> Sequence[Expr]:
            return replaced(point, axis, position_of(broadcast_load(chosen, point), x.shape[axis]))

        task = Task("scatter", [x, chosen, new], [_scattered(x, new, target, reduction)], guards=guards)
        super().__init__([data, indices, updates], {"axis": axis, "reduction": reduction}, task)


def scatter(data: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: str | None = None) -> Tensor:
    """The inverse of `gather_elements`: `data`, with each of `updates` put where its index says along `axis`.

    `indices` has the rank of `data`. It and `updates` broadcast along the other axes. Of several updates to one place
    the last wins, unless `reduction` is "sum", "prod", "max" or "min", which combine them all with what is there.
    """
    x, chosen = input_like(data, "data"), index_input(indices)
    axis = axis_of(axis, x.ndim)
    if chosen.ndim != x.ndim:
        raise HidetValueError(f"the indices {list(chosen.shape)} must broadcast to {list(x.shape)}, and have its rank")
    updates = _stretched(updates, replaced(x.shape, axis, chosen.shape[axis]))
    return ScatterOp(data, indices, updates, axis, reduction).outputs[0]


class ScatterPointsOp(Operator):
    """Its inputs are the data, the updates, and then the indices."""

    def __init__(
        self, data: Tensor, updates: Tensor, *indices: Tensor, axis: int, reduction: str | None = None
    ) -> None:
        x, new, guards = input_like(data, "data"), input_like(updates, "updates"), Guards()
        chosen = [index_input(each) for each in indices]
        rank = len(guards.broadcast(*(node.shape for node in chosen)))
        shape = _shape_of_points(x, chosen, axis, guards)
        reason = f"the updates {list(new.shape)} must have the shape {list(shape)}"
        guards.require(new.ndim == len(shape), reason)
        for size, wanted in zip(new.shape, shape, strict=True):
            guards.unify(size, wanted, reason)

        def target(*point: Expr) -> Sequence[Expr]:
            found = [broadcast_load(node, point[axis : axis + rank]) for node in chosen]
            return *point[:axis], *map(position_of, found, x.shape[axis:]), *point[axis + rank :]

        task = Task("scatter_points", [x, new, *chosen], [_scattered(x, new, target, reduction)], guards=guards)
        super().__init__([data, updates, *indices], {"axis": axis, "reduction": reduction}, task)


def _shape_of_points(x: TensorNode, indices: Sequence[TensorNode], axis: int, guards: Guards) -> tuple[Dim, ...]:
    if not indices or not 0 <= axis <= x.ndim - len(indices):
        raise HidetValueError(f"a tensor of rank {x.ndim} cannot take {len(indices)} indices from the axis {axis} on")
    return *x.shape[:axis], *guards.broadcast(*(node.shape for node in indices)), *x.shape[axis + len(indices) :]


def scatter_points(
    data: Tensor, indices: Sequence[Tensor], updates: Tensor, axis: int = 0, reduction: str | None = None
) -> Tensor:
    """The inverse of `take_points`: NumPy's `data[:, i, j] = updates`, with `axis` colons. See `scatter`."""
    x, chosen = input_like(data, "data"), list(indices) if isinstance(indices, Sequence) else [indices]
    axis = axis_of(axis, x.ndim)
    shape = _shape_of_points(x, [index_input(each) for each in chosen], axis, Guards())
    return ScatterPointsOp(data, _stretched(updates, shape), *chosen, axis=axis, reduction=reduction).outputs[0]


class SliceScatterOp(Operator):
    """`updates` has the slice's shape."""

    def __init__(self, data: Tensor, updates: Tensor, axis: int, first: Dim, step: int) -> None:
        x, new = input_like(data, "data"), input_like(updates, "updates")
        y = _scattered(x, new, lambda *point: replaced(point, axis, first + point[axis] * step), None)
        super().__init__(
            [data, updates], {"axis": axis, "first": first, "step": step}, Task("slice_scatter", [x, new], [y])
        )


def slice_scatter(
    data: Tensor, updates: Tensor, axis: int = 0, start: Dim | None = None, end: Dim | None = None, step: int = 1
) -> Tensor:
    """`data`, with `updates` in place of its `[start:end:step]` along `axis`. The step is positive."""
    axis, step = axis_of(axis, input_like(data, "data").ndim), integer(step, "the step of a slice")
    Guards().require(step > 0, f"the step of slice_scatter must be positive, not {step}")
    low, high = (None if bound is None else as_dim(bound) for bound in (start, end))
    first, length = slice_range(low, high, step, data.shape[axis])
    return SliceScatterOp(data, _stretched(updates, replaced(data.shape, axis, length)), axis, first, step).outputs[0]
