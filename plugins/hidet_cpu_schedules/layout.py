"""Channels last, from one convolution to the next, and the choice of a kernel for each."""

from functools import partial

from hidet_core import FlowGraph, GraphPass, Operator, PassContext, Target, Tensor
from hidet_core.ir import float32, is_static, provable
from hidet_cpu_schedules.conv import packed_conv
from hidet_cpu_schedules.depthwise import depthwise_conv, suits_depthwise
from hidet_cpu_schedules.geometry import Geometry
from hidet_cpu_schedules.matmul import computes_in_float32
from hidet_cpu_schedules.winograd.operator import best_output_tile, winograd_conv
from hidet_ops.layout import carry_channels_last
from hidet_ops.transform import TransposeOp


def has_fast_form(op: Operator) -> bool:
    x, w = op.inputs
    return computes_in_float32(op) and is_static([x.shape[1], *w.shape]) and w.size != 0


def _planar_source(x: Tensor, target: Target) -> Tensor | None:
    """What `x` was transposed from, if it has too few channels for that copy to fill vectors."""
    moved = isinstance(x.op, TransposeOp) and tuple(x.op.attrs["axes"]) == (0, *range(2, x.ndim), 1)
    return x.op.inputs[0] if moved and provable(x.shape[-1] <= max(4, target.lanes(float32) // 2)) else None


def _convolve(op: Operator, x: Tensor, w: Tensor, target: Target) -> Tensor:
    """The result of a `ConvOp`, channels last, given its input `x` in that layout and its weight `w`."""
    geometry, w = Geometry.of(op), w.astype(float32)
    if suits_depthwise(w, geometry, target):
        y = depthwise_conv(x.astype(float32), w, geometry)
    elif (planes := _planar_source(x, target)) is not None:
        y = packed_conv(planes.astype(float32), w, geometry, target, planar=True)
    elif size := best_output_tile(w, geometry, target):
        y = winograd_conv(x.astype(float32), w, geometry, size, target)
    else:
        y = packed_conv(x.astype(float32), w, geometry, target)
    return y.astype(op.outputs[0].dtype)


def _carry_layout(graph: FlowGraph, context: PassContext) -> FlowGraph:
    return carry_channels_last(graph, has_fast_form, partial(_convolve, target=context.configs["target"]))


CHANNELS_LAST = GraphPass("channels_last", _carry_layout, phase="layout", backend="cpu")
