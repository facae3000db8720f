"""Reductions and running sums."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import hidet_ops as ops
from hidet_core import Tensor
from hidet_core.ir import float64
from hidet_onnx.converter import OnnxConverter
from hidet_onnx.converters.arguments import size_tensor
from hidet_onnx.node import OnnxNode
from hidet_ops.axes import axes_of, axis_of
from hidet_ops.precision import widened

_Reduction: TypeAlias = Callable[[Tensor, list[int], bool], Tensor]


def _log_sum_exp(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    x = widened(x, float64)
    peak = ops.max(x, axes, True)
    shift = ops.where(ops.isfinite(peak), peak, 0)
    y = ops.add(ops.log(ops.sum(ops.exp(x - shift), axes, True)), shift)
    return y if keep else ops.squeeze(y, axes)


# Each reduction, and the opset at which its axes became an input.
_REDUCTIONS: dict[str, tuple[_Reduction, int]] = {
    "ReduceL1": (lambda x, axes, keep: ops.sum(ops.abs(x), axes, keep), 18),
    "ReduceL2": (lambda x, axes, keep: ops.sqrt(ops.sum(ops.square(widened(x, float64)), axes, keep)), 18),
    "ReduceLogSum": (lambda x, axes, keep: ops.log(ops.sum(widened(x, float64), axes, keep)), 18),
    "ReduceLogSumExp": (_log_sum_exp, 18),
    "ReduceMax": (ops.max, 18),
    "ReduceMean": (ops.mean, 18),
    "ReduceMin": (ops.min, 18),
    "ReduceProd": (ops.prod, 18),
    "ReduceSum": (ops.sum, 13),
    "ReduceSumSquare": (lambda x, axes, keep: ops.sum(ops.square(x), axes, keep), 18),
}


def _reduce(function: _Reduction, operand: int | str, node: OnnxNode) -> Tensor:
    x = node.input(0)
    axes = list(axes_of(node.numbers(operand), x.ndim)) if node.has(operand) else []
    # With no axes only the reduction is skipped: ReduceL1 still takes absolute values.
    if not node.attribute("noop_with_empty_axes", 0) and not axes:
        axes = list(range(x.ndim))
    return function(x, axes, bool(node.attribute("keepdims"))).astype(x.dtype)


def _position(function: Callable[[Tensor, int, bool], Tensor], node: OnnxNode) -> Tensor:
    x, keep = node.input(0), bool(node.attribute("keepdims"))
    axis = axis_of(node.attribute("axis"), x.ndim)
    if not node.attribute("select_last_index", 0):
        return function(x, axis, keep)
    backwards = x[(slice(None),) * axis + (slice(None, None, -1),)]
    return ops.subtract(size_tensor(x.shape[axis] - 1, node), function(backwards, axis, keep))


def _running(function: Callable[[Tensor, int, bool, bool], Tensor], node: OnnxNode) -> Tensor:
    x, exclusive, reverse = node.input(0), node.attribute("exclusive"), node.attribute("reverse")
    return function(x, axis_of(node.number(1), x.ndim), bool(exclusive), bool(reverse)).astype(x.dtype)


CONVERTERS = [
    *(OnnxConverter(name, partial(_reduce, function, "axes")) for name, (function, _) in _REDUCTIONS.items()),
    *(OnnxConverter(name, partial(_reduce, function, 1), since=at) for name, (function, at) in _REDUCTIONS.items()),
    OnnxConverter("ArgMax", partial(_position, ops.argmax)),
    OnnxConverter("ArgMin", partial(_position, ops.argmin)),
    OnnxConverter("CumProd", partial(_running, ops.cumprod), since=26),
    OnnxConverter("CumSum", partial(_running, ops.cumsum), since=11),
]
