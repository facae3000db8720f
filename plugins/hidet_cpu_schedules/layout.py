"""NHWC from one convolution to the next, and the rules that choose a kernel for each.

A rule is given a `ConvOp`, its input `x` as NHWC and its weight `w`. It returns the NHWC result, or None to pass.
"""

from functools import partial

import hidet_ops as ops
from hidet_core import FlowGraph, GraphPass, Operator, PassContext, Target, Tensor
from hidet_core.ir import float32, is_static, provable, volume
from hidet_cpu_schedules.conv import packed_conv
from hidet_cpu_schedules.depthwise import depthwise_conv, suits_depthwise
from hidet_cpu_schedules.encoding import as_operand, before_widening, computes_in_float32, dot_for
from hidet_cpu_schedules.winograd.operator import best_output_tile, winograd_conv
from hidet_lang.cpu import DotInstruction
from hidet_ops.geometry import Geometry
from hidet_ops.layout import carry_channels_last
from hidet_ops.transform import TransposeOp

# A sum of up to so many products of bytes is exact in float32.
_EXACT_TERMS = 2**24 // (255 * 128)


def _dot(op: Operator, target: Target) -> DotInstruction | None:
    """The instruction for a narrow convolution, if each group's channels can be taken a lane at a time."""
    dot = dot_for(op, target)
    return dot if dot and (op.attrs["groups"] == 1 or op.inputs[1].shape[1] % dot.depth == 0) else None


def has_fast_form(op: Operator, target: Target) -> bool:
    x, w = op.inputs
    if not is_static([x.shape[1], *w.shape]) or w.size == 0:
        return False
    bytes_only = all(before_widening(each).dtype.nbytes == 1 for each in op.inputs)
    is_exact = bytes_only and dot_for(op, target) and volume(w.shape[1:]) <= _EXACT_TERMS
    return bool(computes_in_float32(op) or _dot(op, target) or is_exact)


def _narrow(op: Operator, x: Tensor, w: Tensor, target: Target) -> Tensor | None:
    if (dot := _dot(op, target)) is None:
        return None
    x, geometry = Geometry.of(op).padded(x.astype(before_widening(op.inputs[0]).dtype), 1)
    values, shift = as_operand(x, dot)
    if missing := -w.shape[1] % dot.depth:
        values = ops.pad(values, [0] * (2 * x.ndim - 1) + [missing])
        w = ops.pad(w, [0] * (w.ndim + 1) + [missing] + [0] * (w.ndim - 2))
    y = packed_conv(values, w, geometry, target, dot=dot)
    return y - shift * w.sum(range(1, w.ndim)) if shift else y


def _depthwise(op: Operator, x: Tensor, w: Tensor, target: Target) -> Tensor | None:
    suits = suits_depthwise(w, geometry := Geometry.of(op), target)
    return depthwise_conv(x.astype(float32), w.astype(float32), geometry) if suits else None


def _planar(op: Operator, x: Tensor, w: Tensor, target: Target) -> Tensor | None:
    """A first layer reads its NCHW input directly, if it has too few channels for a transpose to fill vectors."""
    moved = isinstance(x.op, TransposeOp) and tuple(x.op.attrs["axes"]) == (0, *range(2, x.ndim), 1)
    if not moved or not provable(x.shape[-1] <= max(4, target.lanes(float32) // 2)):
        return None
    return packed_conv(x.op.inputs[0], w, Geometry.of(op), target, planar=True)


def _winograd(op: Operator, x: Tensor, w: Tensor, target: Target) -> Tensor | None:
    size = best_output_tile(w, geometry := Geometry.of(op), target)
    return winograd_conv(x.astype(float32), w.astype(float32), geometry, size, target) if size else None


def _direct(op: Operator, x: Tensor, w: Tensor, target: Target) -> Tensor:
    return packed_conv(x, w, Geometry.of(op), target)


# In order of priority. The last one takes any convolution.
CONV_RULES = [_narrow, _depthwise, _planar, _winograd, _direct]


def _convolve(op: Operator, x: Tensor, w: Tensor, target: Target) -> Tensor:
    return next(y for rule in CONV_RULES if (y := rule(op, x, w, target)) is not None).astype(op.outputs[0].dtype)


def _carry_layout(graph: FlowGraph, context: PassContext) -> FlowGraph:
    target = context.configs["target"]
    return carry_channels_last(graph, partial(has_fast_form, target=target), partial(_convolve, target=target))


CHANNELS_LAST = GraphPass("channels_last", _carry_layout, phase="layout", backend="cpu")
