"""Softmax and normalisation over contiguous rows.

Threads share the rows. Each row is read from memory once, through any prologue, into a buffer that stays in the
first-level cache for the later passes:

    softmax      copy and take the maximum   |   exponentiate and sum       |   scale and store
    normalise    copy and sum                |   centre and sum the squares |   scale and store
"""

import math

from hidet_core import Schedule, Target
from hidet_core.ir import accumulator_type, primitives, unravel, volume
from hidet_lang import Script, cast, grid, script, workspace
from hidet_ops.activation import SoftmaxTask
from hidet_ops.normalize import NormalizeTask


def _softmax(task: SoftmaxTask, target: Target) -> Script:
    (x,), (y,) = task.inputs, task.outputs
    outer, length, wide = x.shape[:-1], x.shape[-1], accumulator_type(x.dtype)

    @script
    def softmax() -> None:
        for i in grid(outer, attrs="p" * len(outer)):
            row = workspace(wide, [length])
            peak = cast(-math.inf, wide)
            for j in grid(length, attrs="v"):
                value = cast(x[*i, j], wide)
                row[j] = value
                peak = max(peak, value)
            total = cast(0, wide)
            for j in grid(length, attrs="v"):
                power = primitives.exp(row[j] - peak)
                if not task.attrs["log"]:
                    row[j] = power
                total += power
            factor = primitives.log(total) if task.attrs["log"] else 1 / total
            for j in grid(length, attrs="v"):
                y[*i, j] = row[j] - peak - factor if task.attrs["log"] else row[j] * factor

    return softmax


def _normalize(task: NormalizeTask, target: Target) -> Script:
    (x,), (y,) = task.inputs, task.outputs
    split = x.ndim - task.attrs["num_last_dims"]
    outer, inner, wide = x.shape[:split], x.shape[split:], accumulator_type(x.dtype)
    length = volume(inner)

    @script
    def normalize() -> None:
        for i in grid(outer, attrs="p" * split):
            row = workspace(wide, [length])
            total = cast(0, wide)
            for j in grid(length, attrs="v"):
                value = cast(x[*i, *unravel(j, inner)], wide)
                row[j] = value
                total += value
            mean, squares = total / length, cast(0, wide)
            for j in grid(length, attrs="v"):
                centred = row[j] - mean
                squares += centred * centred
            scale = primitives.rsqrt(squares / length + task.attrs["epsilon"])
            for j in grid(length, attrs="v"):
                y[*i, *unravel(j, inner)] = (row[j] - mean) * scale

    return normalize


def _along_last_axis(task: SoftmaxTask, target: Target) -> bool:
    return bool(task.attrs["axis"] == task.inputs[0].ndim - 1)


SOFTMAX = Schedule("softmax", "cpu", _softmax, task=SoftmaxTask, applies=_along_last_axis, prologues=lambda task: [0])
NORMALIZE = Schedule("normalize", "cpu", _normalize, task=NormalizeTask, prologues=lambda task: [0])
