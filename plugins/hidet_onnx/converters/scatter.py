"""Operators that replace some of a tensor's elements."""

import hidet_ops as ops
from hidet_core import HidetValueError, Tensor, UnsupportedError
from hidet_onnx.converter import OnnxConverter
from hidet_onnx.converters.arguments import axis_of, choice, ranked
from hidet_onnx.node import OnnxNode
from hidet_ops.transform import ScatterOp, ScatterPointsOp

_REDUCTIONS = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def _reduction(node: OnnxNode) -> str | None:
    return _REDUCTIONS[choice(node, "reduction", _REDUCTIONS, "none")]


def _elements(node: OnnxNode) -> Tensor:
    data, indices, updates = map(node.input, range(3))
    return ScatterOp(data, indices, updates, axis_of(data, node.attribute("axis")), _reduction(node)).outputs[0]


def _points(node: OnnxNode) -> Tensor:
    data, indices, updates = node.input(0), ranked(node.input(1), 1), node.input(2)
    if not isinstance(depth := indices.shape[-1], int):
        raise UnsupportedError(f"the last size of the indices {indices.signature()} must be fixed while compiling")
    if depth == 0:  # each update is the whole tensor
        first = ops.full(indices.shape[:-1], 0, "int64", data.device)
        return ScatterPointsOp(data.unsqueeze(0), updates, first, axis=0, reduction=_reduction(node)).outputs[0][0]
    columns = [indices[..., i] for i in range(min(depth, data.ndim + 1))]
    return ScatterPointsOp(data, updates, *columns, axis=0, reduction=_reduction(node)).outputs[0]


def _cache(node: OnnxNode) -> Tensor:
    cache, new = node.input(0), node.input(1)
    axis, circular = axis_of(cache, node.attribute("axis")), choice(node, "mode", ["linear", "circular"]) == "circular"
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
