"""Transposed convolution as an ordinary one.

With stride s, the outputs s * q + r for each phase r use only the taps r, r + s, r + 2s, ... So each phase is a
convolution of the input with a kernel s times shorter. The phases run together as s times the filters, and the
shuffle that interleaves them fuses into the store:

    [n, filters * s, q]  ->  [n, filters, q, s]  ->  [n, filters, q * s]  ->  cropped by the padding
"""

import itertools
import math
import operator
from typing import Any

import hidet_ops as ops
from hidet_core import Operator, ResolveRule, Task, Tensor, compute, input_like
from hidet_core.ir import Shape, volume
from hidet_cpu_schedules.layout import has_fast_form
from hidet_ops.conv import ConvOp
from hidet_ops.geometry import fixed

# Along an axis with a stride, a dilation becomes taps of zero. This bounds how much that multiplies the weights.
_MOST_SPREAD = 16


class CropOp(Operator):
    """The pixels of a channels-last image from `starts` on, `sizes` of them. The image is known to have them all."""

    def __init__(self, image: Tensor, starts: tuple[int, ...], sizes: Shape) -> None:
        x = input_like(image, "image")
        y = compute("y", [x.shape[0], *sizes, x.shape[-1]], lambda *i: x[list(map(operator.add, i, (0, *starts, 0)))])
        super().__init__([image], {"starts": starts, "sizes": sizes}, Task("crop", [x], [y]))


class PhasesOp(ConvOp):
    """A convolution that may have no window at all, as a transposed one may have no output."""

    def __init__(self, *arguments: Any, **attributes: Any) -> None:
        super().__init__(*arguments, **attributes)
        assert self.task is not None
        self.task.guards = ()


def _spread(w: Tensor, gaps: list[int]) -> Tensor:
    """The kernel with its taps `gaps` apart, and zeros between them."""
    for axis, gap in enumerate(gaps, 2):
        if gap > 1:
            after = [gap - 1 if each == axis + 1 else 0 for each in range(w.ndim + 1)]
            wide = ops.pad(w.unsqueeze(axis + 1), [0] * len(after) + after)
            w = wide.reshape([*w.shape[:axis], -1, *w.shape[axis + 1 :]])[(slice(None),) * axis + (slice(1 - gap),)]
    return w


def _phase_weights(w: Tensor, stride: tuple[int, ...], groups: int) -> Tensor:
    """[channels, filters, *kernel] as [groups * phases * filters, channels / groups, *shorter kernel], reversed."""
    (channels, filters, *kernel), rank = fixed(w.shape), len(stride)
    taps = [-(-size // step) for size, step in zip(kernel, stride, strict=True)]
    if any(missing := [-size % step for size, step in zip(kernel, stride, strict=True)]):
        w = ops.pad(w, [0] * (rank + 4) + missing)
    split = w.reshape([groups, channels // groups, filters, *itertools.chain(*zip(taps, stride, strict=True))])
    ordered = ops.transpose(split, [0, *range(4, split.ndim, 2), 2, 1, *range(3, split.ndim, 2)])
    return ordered.reshape([-1, channels // groups, *taps])[(..., *[slice(None, None, -1)] * rank)]


class TransposedAsConv(ResolveRule):
    phase = "algorithm"
    backend = "cpu"

    def resolve(self, op: Operator) -> list[Tensor] | None:
        (x, w), (y,) = op.inputs, op.outputs
        stride, dilations, padding, groups = (op.attrs[name] for name in ("stride", "dilations", "padding", "groups"))
        gaps = [dilation if step > 1 else 1 for step, dilation in zip(stride, dilations, strict=True)]
        if (
            math.prod(gaps) > _MOST_SPREAD
            or 0 in y.shape
            or not (y.dtype.is_float() and has_fast_form(op))
            or not all(isinstance(amount, int) and amount >= 0 for amount in (*padding, *op.attrs["output_padding"]))
        ):
            return None
        w, dilations = _spread(w, gaps), [dilation // gap for dilation, gap in zip(dilations, gaps, strict=True)]
        weights, rank = _phase_weights(w, stride, groups), len(stride)

        # Whole values of q that the padding crops away are not computed.
        leading, trailing, starts = [], [], []
        for axis, (step, dilation, extra) in enumerate(zip(stride, dilations, op.attrs["output_padding"], strict=True)):
            reach = (weights.shape[axis + 2] - 1) * dilation
            leading.append(max(0, reach - padding[axis] // step))
            starts.append(padding[axis] - (reach - leading[-1]) * step)
            last_tap = (w.shape[axis + 2] - 1) * dilation + extra - padding[rank + axis]
            trailing.append(max(0, last_tap // step))
        phases = PhasesOp(x, weights, 1, dilations, groups, [*leading, *trailing]).outputs[0]

        batch, _, *lengths = phases.shape
        split = phases.reshape([batch, groups, *stride, w.shape[1], *lengths])
        order = itertools.chain(*((rank + 3 + axis, 2 + axis) for axis in range(rank)))
        sizes = [volume(pair) for pair in zip(lengths, stride, strict=True)]
        whole = ops.transpose(split, [0, *order, 1, rank + 2]).reshape([batch, *sizes, y.shape[1]])
        return [ops.transpose(CropOp(whole, tuple(starts), y.shape[2:]).outputs[0], [0, rank + 1, *range(1, rank + 1)])]
