"""Put GELU, layer norm, RMS norm and log-softmax back together from the pieces in which exporters write them.

Each step has a few spellings, and there is a rule for every combination. Both orders of a sum or a product are the
matcher's business, and a piece that a model computes twice has been merged by the phase before.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import hidet_ops as ops
from hidet_core import Tensor, TensorPattern
from hidet_ops.arithmetic import ErfOp, ExpOp, LogOp, PowOp, ReciprocalOp, RsqrtOp, SqrtOp, SquareOp, TanhOp
from hidet_ops.reduce import ReduceMaxOp, ReduceMeanOp, ReduceSumOp, ReduceVarOp
from hidet_rewrite.rule import Number, Rule, apply, uniform_value

Unary: TypeAlias = Callable[[TensorPattern], TensorPattern]
Binary: TypeAlias = Callable[[TensorPattern, TensorPattern], TensorPattern]


def _about(value: float) -> Number:
    return Number(value, rounded=True)


# GELU is x * (1 + s(x)) / 2, where s is erf(x / sqrt(2)), or about tanh(_SLOPE * (x + _CUBIC * x^3)).
_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715

_ERF_ARGUMENTS: list[Unary] = [lambda x: x / _about(math.sqrt(2)), lambda x: x * _about(math.sqrt(0.5))]
_TANH_ARGUMENTS: list[Unary] = [
    lambda x: _about(_SLOPE) * (x + _about(_CUBIC) * apply(PowOp, x, Number(3))),
    lambda x: _about(_SLOPE) * (x + _about(_CUBIC) * (x * x * x)),
    lambda x: _about(_SLOPE) * (x + _about(_CUBIC) * x * x * x),
    lambda x: _about(_SLOPE) * x * (Number(1) + _about(_CUBIC) * x * x),
    lambda x: _about(_SLOPE) * x * (Number(1) + _about(_CUBIC) * (x * x)),
]
_HALVED_PRODUCTS: list[Binary] = [
    lambda x, gate: x * gate * Number(0.5),
    lambda x, gate: x * Number(0.5) * gate,
    lambda x, gate: x * (gate * Number(0.5)),
    lambda x, gate: x * gate / Number(2),
    lambda x, gate: x / Number(2) * gate,
    lambda x, gate: x * (gate / Number(2)),
]


def _gelu(function: type, argument: Unary, product: Binary) -> Rule:
    return Rule(
        "gelu",
        lambda x: product(x, Number(1) + apply(function, argument(x))),
        lambda y, x: ops.gelu(x, approximate=function is TanhOp) if x.dtype.is_float() else None,
        phase="recognize",
    )


# From x and x - mean.
_VARIANCES: list[Binary] = [
    lambda x, centred: apply(ReduceMeanOp, apply(PowOp, centred, Number(2))),
    lambda x, centred: apply(ReduceMeanOp, centred * centred),
    lambda x, centred: apply(ReduceMeanOp, apply(SquareOp, centred)),
    lambda x, centred: apply(ReduceVarOp, x),
]
# From x - mean and variance + epsilon.
_SCALINGS: list[Binary] = [
    lambda centred, spread: centred / apply(SqrtOp, spread),
    lambda centred, spread: centred * apply(RsqrtOp, spread),
    lambda centred, spread: centred * apply(ReciprocalOp, apply(SqrtOp, spread)),
    lambda centred, spread: centred * (Number(1) / apply(SqrtOp, spread)),
    lambda centred, spread: centred * apply(PowOp, spread, Number(-0.5)),
]


def _normalized(
    norm: Callable[..., Tensor], y: Tensor, x: Tensor, epsilon: Tensor, mean: Tensor, variance: Tensor
) -> Tensor | None:
    count, number = len(mean.op.attrs["dims"]), uniform_value(epsilon)
    trailing = tuple(range(x.ndim - count, x.ndim))
    for attrs in mean.op.attrs, variance.op.attrs:
        if attrs["dims"] != trailing or not attrs["keep_dim"] or attrs.get("correction"):
            return None
    return norm(x, count, number.value) if count and number is not None and x.dtype.is_float() else None


def _layer_norm(variance_of: Binary, scaling: Binary) -> Rule:
    def source(x: TensorPattern, epsilon: TensorPattern) -> list[TensorPattern]:
        mean = apply(ReduceMeanOp, x)
        variance = variance_of(x, centred := x - mean)
        return [scaling(centred, variance + epsilon), mean, variance]

    return Rule("layer_norm", source, partial(_normalized, ops.layer_norm), phase="recognize")


def _rms_norm(mean_square: Binary, scaling: Binary) -> Rule:
    """It is a layer norm's tail, so that comes first."""

    def source(x: TensorPattern, epsilon: TensorPattern) -> list[TensorPattern]:
        return [scaling(x, (mean := mean_square(x, x)) + epsilon), mean, mean]

    return Rule("rms_norm", source, partial(_normalized, ops.rms_norm), phase="recognize")


def _log_softmax_pieces(x: TensorPattern) -> list[TensorPattern]:
    shifted = x - (peak := apply(ReduceMaxOp, x))
    total = apply(ReduceSumOp, apply(ExpOp, shifted))
    return [shifted - apply(LogOp, total), peak, total]


def _log_softmax(y: Tensor, x: Tensor, peak: Tensor, total: Tensor) -> Tensor | None:
    axis, *more = peak.op.attrs["dims"] or (None,)
    alike = peak.op.attrs == total.op.attrs and peak.op.attrs["keep_dim"]
    return ops.logsoftmax(x, axis) if alike and axis is not None and not more and x.dtype.is_float() else None


RULES = [
    Rule("log_softmax", _log_softmax_pieces, _log_softmax, phase="recognize"),
    *itertools.starmap(_gelu, itertools.product([ErfOp], _ERF_ARGUMENTS, _HALVED_PRODUCTS)),
    *itertools.starmap(_gelu, itertools.product([TanhOp], _TANH_ARGUMENTS, _HALVED_PRODUCTS)),
    *itertools.starmap(_layer_norm, itertools.product(_VARIANCES, _SCALINGS)),
    *itertools.starmap(_rms_norm, itertools.product(_VARIANCES[:-1], _SCALINGS)),
]
