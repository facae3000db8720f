"""Operators that replace some of a tensor's elements."""

from collections.abc import Callable

import hidet_ops as ops
from hidet_core import HidetTypeError, HidetValueError, Operator, Tensor, UnsupportedError
from hidet_onnx.converter import OnnxConverter
from hidet_onnx.converters.arguments import choice, ranked
from hidet_onnx.node import OnnxNode
from hidet_ops.axes import axis_of
from hidet_ops.transform import ScatterOp, ScatterPointsOp

_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def _reduced(node: OnnxNode, data: Tensor, scatter: Callable[[Tensor, Tensor, str | None], Operator]) -> Tensor:
    """`scatter` takes the data, the updates and a reduction. A mean counts the old value too, and floors."""
    updates, reduction = node.input(2), choice(node, "reduction", [*_REDUCTIONS, "mean"], "none")
    if reduction != "mean":
        return scatter(data, updates, _REDUCTIONS[reduction]).outputs[0]
    if data.dtype.is_boolean():
        raise HidetTypeError("booleans have no mean")
    wide = "float64" if data.dtype.is_float() else "uint64" if data.dtype.kind == "uint" else "int64"
    (totals,) = scatter(data.astype(wide), updates.astype(wide), "sum").outputs
    old, new = (ops.full(x.shape, 1, wide, x.device) for x in (data, updates))
    (counts,) = scatter(old, new, "sum").outputs
    return (totals / counts if data.dtype.is_float() else totals // counts).astype(data.dtype)


def _elements(node: OnnxNode) -> Tensor:
    indices, axis = node.input(1), axis_of(node.attribute("axis"), node.input(0).ndim)
    return _reduced(node, node.input(0), lambda x, updates, kind: ScatterOp(x, indices, updates, axis, kind))


def _points(node: OnnxNode) -> Tensor:
    data, indices = node.input(0), ranked(node.input(1), 1)
    if not isinstance(depth := indices.shape[-1], int):
        raise UnsupportedError(f"the last size of the indices {indices.signature()} must be fixed while compiling")
    # With no index, each update is the whole tensor.
    columns = [indices[..., i] for i in range(min(depth, data.ndim + 1))]
    columns = columns or [ops.full(indices.shape[:-1], 0, "int64", data.device)]
    base = data if depth else data.unsqueeze(0)
    result = _reduced(
        node, base, lambda x, updates, kind: ScatterPointsOp(x, updates, *columns, axis=0, reduction=kind)
    )
    return result.reshape(data.shape)


def _cache(node: OnnxNode) -> Tensor:
    cache, new = node.input(0), node.input(1)
    axis, circular = (
        axis_of(node.attribute("axis"), cache.ndim),
        choice(node, "mode", ["linear", "circular"]) == "circular",
    )
    if axis == 0 or new.ndim != cache.ndim:
        raise HidetValueError(f"{new.signature()} cannot update {cache.signature()} along the axis {axis}")
    places = ops.arange(new.shape[axis], device=new.device).reshape([-1, *[1] * (new.ndim - axis - 1)])
    places = places.unsqueeze(list(range(axis)))
    if node.has(2):
        places = places + node.input(2).reshape([cache.shape[0], *[1] * (new.ndim - 1)])
    capacity = ops.full([], cache.shape[axis], "int64", new.device)
    # A negative place is out of range here, and does not count from the end.
    return ops.scatter(cache, places % capacity if circular else ops.where(places < 0, capacity, places), new, axis)


CONVERTERS = [
    OnnxConverter("Scatter", _elements, since=9),
    OnnxConverter("ScatterElements", _elements, since=11),
    OnnxConverter("ScatterND", _points, since=11),
    OnnxConverter("TensorScatter", _cache, since=24),
]
