"""Softmax and normalisation over contiguous rows.

Threads share the rows. Each row is read from memory once, through any prologue, into a buffer that stays in the
first-level cache for the later passes:

    softmax      copy and take the maximum   |   exponentiate and sum       |   scale and store
    normalise    copy and sum                |   sum deviations and squares |   scale and store
"""

# ruff: noqa: B023 - a script's lambdas are called at once, while it is translated

import math
from collections.abc import Callable
from typing import Any

from hidet_core import DataType, Schedule, Target, TensorNode
from hidet_core.ir import Dim, Expr, accumulator_type, ceil_div, float64, primitives, provable, select, unravel, volume
from hidet_lang import Script, cast, grid, inline, script, workspace
from hidet_ops.activation import SoftmaxTask
from hidet_ops.affine import RangeTask
from hidet_ops.normalize import NormalizeTask

# A float32 total drifts over a long row, so that is summed in blocks, and the blocks in float64.
_BLOCK = 2048


def _block(length: Dim, block: Expr) -> Any:
    return grid(length if provable(length <= _BLOCK) else primitives.min(_BLOCK, length - block * _BLOCK), attrs="v")


@inline
def _sum(length: Dim, dtype: DataType, term: Callable[[Expr], Any]) -> Expr:
    total = cast(0, float64)
    for block in grid(ceil_div(length, _BLOCK)):
        partial = cast(0, dtype)
        for j in _block(length, block):
            partial += term(block * _BLOCK + j)
        total += partial
    return cast(total, dtype)


@inline
def _moments(row: TensorNode, centre: Expr) -> tuple[Expr, Expr]:
    """The means of `row - centre` and of its squares, in one pass."""
    (length,), total, squares = row.shape, cast(0, float64), cast(0, float64)
    for block in grid(ceil_div(length, _BLOCK)):
        partial, partial_squares = cast(0, row.dtype), cast(0, row.dtype)
        for j in _block(length, block):
            deviation = row[block * _BLOCK + j] - centre
            partial += deviation
            partial_squares += deviation * deviation
        total += partial
        squares += partial_squares
    return cast(total, row.dtype) / length, cast(squares, row.dtype) / length


@inline
def _kept(row: TensorNode, j: Expr, value: Expr) -> Expr:
    row[j] = value
    return value


def _softmax(task: SoftmaxTask, target: Target) -> Script:
    (x,), (y,) = task.inputs, task.outputs
    outer, length, wide = x.shape[:-1], x.shape[-1], accumulator_type(x.dtype)

    @script
    def softmax() -> None:
        for i in grid(outer, attrs="p" * len(outer)):
            row = workspace(wide, [length])
            peak = cast(-math.inf, wide)
            for j in grid(length, attrs="v"):
                peak = max(peak, _kept(row, j, cast(x[*i, j], wide)))
            if task.attrs["log"]:
                # The 1 of each maximum is counted apart, or it would round the other terms away.
                ties = _sum(length, wide, lambda j: select(row[j] - peak == 0, cast(1, wide), 0))
                rest = _sum(length, wide, lambda j: select(row[j] - peak == 0, 0, primitives.exp(row[j] - peak)))
                shift = primitives.log1p(ties - 1 + rest)
                for j in grid(length, attrs="v"):
                    y[*i, j] = row[j] - peak - shift
            else:
                scale = 1 / _sum(length, wide, lambda j: _kept(row, j, primitives.exp(row[j] - peak)))
                for j in grid(length, attrs="v"):
                    y[*i, j] = row[j] * scale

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
            estimate = _sum(length, wide, lambda j: _kept(row, j, cast(x[*i, *unravel(j, inner)], wide))) / length
            mean, scale = task.mean_and_scale(estimate, *_moments(row, estimate))
            for j in grid(length, attrs="v"):
                y[*i, *unravel(j, inner)] = (row[j] - mean) * scale

    return normalize


def _range(task: RangeTask, target: Target) -> Script:
    (x,), (least, greatest) = task.inputs, task.outputs

    @script
    def both_ends() -> None:
        for i in grid(x.shape[:-1], attrs="p" * (x.ndim - 1)):
            low, high = cast(math.inf, accumulator_type(x.dtype)), cast(-math.inf, accumulator_type(x.dtype))
            for j in grid(x.shape[-1], attrs="v"):
                value = cast(x[*i, j], low.dtype)
                low = min(low, value)
                high = max(high, value)
            least[*i, 0], greatest[*i, 0] = low, high

    return both_ends


def _along_last_axis(task: SoftmaxTask, target: Target) -> bool:
    return bool(task.attrs["axis"] == task.inputs[0].ndim - 1)


SOFTMAX = Schedule("softmax", "cpu", _softmax, task=SoftmaxTask, applies=_along_last_axis, prologues=lambda task: [0])
NORMALIZE = Schedule("normalize", "cpu", _normalize, task=NormalizeTask, prologues=lambda task: [0])
RANGE = Schedule("range", "cpu", _range, task=RangeTask, prologues=lambda task: [0])
