"""Reductions, running totals and sorting."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import hidet_ops as ops
from hidet_core import Tensor, UnsupportedError
from hidet_core.ir import Dim, as_dim, cast, float32, float64, primitives, provable, volume
from hidet_ops.precision import widened
from hidet_torch.converter import TorchNode
from hidet_torch.converters.arguments import Table, narrowed, ranked, shaped, typed

_Reduction: TypeAlias = Callable[[Tensor, Sequence[int], bool], Tensor]

_LONGEST_SEARCH = 1024


def _axes(x: Tensor, given: Any) -> list[int]:
    """An empty list means all of them. In the overloads that take no axes, `given` is a dtype."""
    axes = [given] if isinstance(given, int) else given if isinstance(given, list) else []
    return (axes or list(range(x.ndim))) if x.ndim else []


def _reduce(function: _Reduction) -> Callable[..., Tensor]:
    def convert(node: TorchNode, x: Tensor, axes: Any = None, keep: bool = False, *_: Any) -> Tensor:
        return function(x.astype(node.dtype), _axes(x, axes), keep)

    return convert


def _quantifier(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For these two alone, an empty list of axes means none."""
    return lambda node, x, axes=None, keep=False: function(x, axis=[] if axes == [] else _axes(x, axes), keepdims=keep)


def _variance(node: TorchNode, x: Tensor, axes: Any, correction: Any, keep: bool) -> Tensor:
    axes, correction = _axes(x, axes), 1 if correction is None else correction
    if isinstance(correction, int):
        return ops.var(widened(x), axes, keep, correction=correction)
    count = cast(volume(x.shape[axis] for axis in axes), float64)
    spread = ops.var(widened(x), axes, keep)
    return spread * typed(node, count / primitives.max(count - correction, 0), spread.dtype)


def _with_mean(spread: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    return lambda node, x, axes, *rest: [spread(node, x, axes, *rest), ops.mean(x, _axes(x, axes), rest[-1])]


def _deviation(node: TorchNode, *arguments: Any) -> Tensor:
    return ops.sqrt(_variance(node, *arguments))


def _position(function: Callable[[Tensor, int, bool], Tensor]) -> Callable[..., Tensor]:
    def convert(node: TorchNode, x: Tensor, axis: int | None, keep: bool) -> Tensor:
        return function(shaped(x, [x.size]), 0, False) if axis is None else function(ranked(x), axis, keep)

    return convert


def _extreme(value: _Reduction, position: Callable[[Tensor, int, bool], Tensor]) -> Callable[..., list[Tensor]]:
    return lambda node, x, axis, keep: [value(ranked(x), [axis], keep), position(ranked(x), axis, keep)]


def _running(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    """Eager keeps the running total of float32 in float64, and that of 16-bit floats in float32."""

    def convert(node: TorchNode, x: Tensor, axis: int, _: Any) -> Tensor:
        x = ranked(x).astype(node.dtype)
        return function(x.astype(float64) if x.dtype is float32 else widened(x), axis)

    return convert


def _sorted(x: Tensor, axis: int, descending: bool) -> list[Tensor]:
    order = ops.argsort(ranked(x), axis, descending)
    return [ops.gather_elements(ranked(x), order, axis), order]


def _kth(node: TorchNode, x: Tensor, k: Dim, axis: int, keep: bool) -> list[Tensor]:
    return [narrowed(each, axis, as_dim(k - 1), 1) for each in ops.topk(ranked(x), k, axis, largest=False)]


def _search(node: TorchNode, ordered: Tensor, values: Any, narrow: bool, right: bool, *more: Any) -> Tensor:
    """An insertion point is the number of elements that come before it."""
    side, sorter = more or (None, None)
    ordered = ordered if sorter is None else ops.gather_elements(ordered, sorter, -1)
    if not provable(ordered.shape[-1] <= _LONGEST_SEARCH):
        raise UnsupportedError(f"it is compiled only for rows of up to {_LONGEST_SEARCH} elements")
    row = ordered if ordered.ndim == 1 else ordered.unsqueeze(-2)
    sought = values.unsqueeze(-1) if isinstance(values, Tensor) else values
    return ops.sum(~(row > sought if right or side == "right" else row >= sought), -1)


CONVERTERS: Table = {
    "searchsorted.Tensor searchsorted.Scalar": _search,
    "bucketize.Tensor bucketize.Scalar": lambda node, values, ordered, *how: _search(node, ordered, values, *how),
    "sum sum.dim_IntList": _reduce(ops.sum),
    "mean mean.dim": _reduce(ops.mean),
    "prod prod.dim_int": _reduce(ops.prod),
    "amax max": _reduce(ops.max),
    "amin min": _reduce(ops.min),
    "any any.dim any.dims": _quantifier(ops.any),
    "all all.dim all.dims": _quantifier(ops.all),
    "var.correction": _variance,
    "std.correction": _deviation,
    "var_mean.correction": _with_mean(_variance),
    "std_mean.correction": _with_mean(_deviation),
    "argmax": _position(ops.argmax),
    "argmin": _position(ops.argmin),
    "max.dim": _extreme(ops.max, ops.argmax),
    "min.dim": _extreme(ops.min, ops.argmin),
    "cumsum": _running(ops.cumsum),
    "cumprod": _running(ops.cumprod),
    "sort": lambda node, x, axis, descending: _sorted(x, axis, descending),
    "sort.stable": lambda node, x, stable, axis, descending: _sorted(x, axis, descending),
    "topk": lambda node, x, k, axis, largest, _: ops.topk(ranked(x), k, axis, largest),
    "kthvalue": _kth,
}
