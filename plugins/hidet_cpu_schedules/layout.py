"""Channels last, from one convolution to the next, and the choice of a kernel for each."""

from functools import partial

import hidet_ops as ops
from hidet_core import DataType, FlowGraph, GraphPass, Operator, PassContext, Target, Tensor
from hidet_core.ir import float32, int8, is_static, provable, volume
from hidet_cpu_schedules.conv import packed_conv
from hidet_cpu_schedules.depthwise import depthwise_conv, suits_depthwise
from hidet_cpu_schedules.integers import byte_operands, in_native_type
from hidet_cpu_schedules.matmul_rules import computes_in_float32
from hidet_cpu_schedules.packing import as_stored
from hidet_cpu_schedules.winograd.operator import best_output_tile, winograd_conv
from hidet_ops.geometry import Geometry
from hidet_ops.layout import carry_channels_last
from hidet_ops.transform import TransposeOp

# A sum of up to so many products of bytes is exact in float32.
_EXACT_TERMS = 2**24 // (255 * 128)


def has_fast_form(op: Operator) -> bool:
    x, w = op.inputs
    if not is_static([x.shape[1], *w.shape]) or w.size == 0:
        return False
    return computes_in_float32(op) or bool(
        byte_operands(op) and (_fills_words(op) or volume(w.shape[1:]) <= _EXACT_TERMS)
    )


def _fills_words(op: Operator) -> bool:
    """Whether each group's channels can be taken four at a time."""
    return bool(op.attrs["groups"] == 1 or op.inputs[1].shape[1] % 4 == 0)


def _convolve_bytes(x: Tensor, w: Tensor, given: DataType, geometry: Geometry, target: Target) -> Tensor:
    x, geometry = geometry.padded(x.astype(given), 1)
    levels, shift = in_native_type(x, given, target)
    if missing := -w.shape[1] % 4:
        levels = ops.pad(levels, [0] * (2 * x.ndim - 1) + [missing])
        w = ops.pad(w, [0] * (w.ndim + 1) + [missing] + [0] * (w.ndim - 2))
    y = packed_conv(levels, w.astype(int8), geometry, target)
    return y - shift * w.sum(range(1, w.ndim)) if shift else y


def _planar_source(x: Tensor, target: Target) -> Tensor | None:
    """What `x` was transposed from, if it has too few channels for that copy to fill vectors."""
    moved = isinstance(x.op, TransposeOp) and tuple(x.op.attrs["axes"]) == (0, *range(2, x.ndim), 1)
    return x.op.inputs[0] if moved and provable(x.shape[-1] <= max(4, target.lanes(float32) // 2)) else None


def _convolve(op: Operator, x: Tensor, w: Tensor, target: Target) -> Tensor:
    """The result of a `ConvOp`, channels last, given its input `x` in that layout and its weight `w`."""
    geometry, stored, wide = Geometry.of(op), as_stored(w), w.astype(float32)
    if (operands := byte_operands(op)) and _fills_words(op):
        y = _convolve_bytes(x, w, operands[0].dtype, geometry, target)
    elif suits_depthwise(w, geometry, target):
        y = depthwise_conv(x.astype(float32), wide, geometry)
    elif (planes := _planar_source(x, target)) is not None:
        y = packed_conv(planes.astype(float32), stored, geometry, target, planar=True)
    elif size := best_output_tile(w, geometry, target):
        y = winograd_conv(x.astype(float32), wide, geometry, size, target)
    else:
        y = packed_conv(x.astype(float32), stored, geometry, target)
    return y.astype(op.outputs[0].dtype)


def _carry_layout(graph: FlowGraph, context: PassContext) -> FlowGraph:
    return carry_channels_last(graph, has_fast_form, partial(_convolve, target=context.configs["target"]))


CHANNELS_LAST = GraphPass("channels_last", _carry_layout, phase="layout", backend="cpu")
