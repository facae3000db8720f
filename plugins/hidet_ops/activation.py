"""Activation functions, written with the primitives that vectorise. NaN passes through all of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from hidet_core import HidetTypeError, Operator, Tensor, TensorNode, compute, reduce
from hidet_core.ir import Dim, Expr, GridCompute, cast, primitives, select
from hidet_ops._arguments import axis_of, float_input, replaced, scalar
from hidet_ops.arithmetic import clamp
from hidet_ops.elementwise import BinaryOp, ElementwiseOp, Operand, UnaryOp, as_tensors, unary
from hidet_ops.precision import rounded_once, widen
from hidet_ops.rows import Row, RowTask

__all__ = [
    "GeluOp",
    "HardsigmoidOp",
    "HardswishOp",
    "LeakyReluOp",
    "LogSoftmaxOp",
    "PreluOp",
    "Relu6Op",
    "ReluOp",
    "SigmoidOp",
    "SiluOp",
    "SoftmaxOp",
    "SoftmaxTask",
]


def _relu6(x: Expr) -> Expr:
    return primitives.min(primitives.max(x, 0), 6)


def _gelu(x: Expr, approximate: bool) -> Any:
    if approximate:
        return 0.5 * x * (1.0 + primitives.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1.0 + primitives.erf(x * math.sqrt(0.5)))


class ReluOp(UnaryOp):
    formula = staticmethod(lambda x: primitives.max(x, 0))


class Relu6Op(UnaryOp):
    formula = staticmethod(_relu6)


class SigmoidOp(UnaryOp):
    formula = staticmethod(rounded_once(lambda x: 1.0 / (1.0 + primitives.exp(-x))))


class SiluOp(UnaryOp):
    """`x * sigmoid(x)`, also called swish."""

    formula = staticmethod(rounded_once(lambda x: x / (1.0 + primitives.exp(-x))))


class HardsigmoidOp(UnaryOp):
    """`clamp(x + 3, 0, 6) / 6`."""

    formula = staticmethod(rounded_once(lambda x: _relu6(x + 3.0) / 6.0))


class HardswishOp(UnaryOp):
    """`x * hardsigmoid(x)`."""

    formula = staticmethod(rounded_once(lambda x: x * (_relu6(x + 3.0) / 6.0)))


class PreluOp(BinaryOp):
    formula = staticmethod(lambda x, slope: select(x < 0, x * slope, x))


class LeakyReluOp(ElementwiseOp):
    formula = staticmethod(rounded_once(lambda x, alpha: select(x < 0, x * alpha, x)))

    def __init__(self, x: Tensor, alpha: float) -> None:
        super().__init__(x, alpha=scalar(alpha, "alpha"))


class GeluOp(ElementwiseOp):
    formula = staticmethod(rounded_once(_gelu))

    def __init__(self, x: Tensor, approximate: bool = False) -> None:
        if isinstance(approximate, str):
            raise HidetTypeError(f"approximate must be True or False, not {approximate!r}")
        super().__init__(x, approximate=bool(approximate))


relu = unary(ReluOp)
relu6 = unary(Relu6Op)
sigmoid = unary(SigmoidOp)
silu = unary(SiluOp)
hardsigmoid = unary(HardsigmoidOp)
hardswish = unary(HardswishOp)


def prelu(x: Tensor, slope: Operand) -> Tensor:
    """`x * slope` where `x` is negative. `slope` broadcasts from the last axis, as any operand does."""
    return PreluOp(*as_tensors(x, slope)).outputs[0]


def leaky_relu(x: Tensor, alpha: float) -> Tensor:
    """`x * alpha` where `x` is negative."""
    return LeakyReluOp(x, alpha).outputs[0]


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    """`x` times the normal distribution function of `x`; through tanh if `approximate`."""
    return GeluOp(x, approximate).outputs[0]


def clip(x: Tensor, min_val: Operand | None = None, max_val: Operand | None = None) -> Tensor:
    """`clamp` under its other name."""
    return clamp(x, min_val, max_val)


def define_softmax(x: TensorNode, axis: int, log: bool = False) -> GridCompute:
    """The row's maximum is subtracted first, so that no exponential overflows."""
    rows, length = replaced(x.shape, axis, 1), [x.shape[axis]]
    peak = compute("peak", rows, lambda *i: reduce(length, lambda k: widen(x[replaced(i, axis, k)]), "max"))
    shifted = compute("shifted", x.shape, lambda *i: widen(x[i]) - peak[replaced(i, axis, 0)])
    power = compute("power", x.shape, lambda *i: primitives.exp(shifted[i]))

    def total(name: str, term: Callable[[Sequence[Dim]], Expr]) -> Callable[[Sequence[Expr]], Expr]:
        sums = compute(name, rows, lambda *i: reduce(length, lambda k: term(replaced(i, axis, k)), "sum"))
        return lambda i: sums[replaced(i, axis, 0)]

    if not log:
        powers = total("total", lambda i: power[i])
        return compute("y", x.shape, lambda *i: cast(power[i] / powers(i), x.dtype))
    # Beside the 1 of the maximum the other terms would be rounded away, and they are all there is to its logarithm.
    ties = total("ties", lambda i: cast(shifted[i] == 0, power.dtype))
    rest = total("rest", lambda i: select(shifted[i] == 0, 0, power[i]))
    return compute("y", x.shape, lambda *i: cast(shifted[i] - primitives.log1p(ties(i) - 1 + rest(i)), x.dtype))


class SoftmaxTask(RowTask):
    """The softmax along `attrs["axis"]`, or its logarithm if `attrs["log"]`."""

    def __init__(self, x: TensorNode, axis: int, log: bool) -> None:
        name = "logsoftmax" if log else "softmax"
        super().__init__(name, [x], [define_softmax(x, axis, log)], attributes={"axis": axis, "log": log})
        self.row_axes = int(axis == x.ndim - 1)

    def compute_row(self, row: Row) -> None:
        """The passes of `define_softmax`."""
        peak = row.max()
        if self.attrs["log"]:
            ties, rest = row.sums(
                lambda x: select(x - peak == 0, cast(1, x.dtype), 0),
                lambda x: select(x - peak == 0, 0, primitives.exp(x - peak)),
            )
            shift = row.let(primitives.log1p(ties - 1 + rest))
            row.store(lambda x: x - peak - shift)
        else:
            row.map(lambda x: primitives.exp(x - peak))
            scale = row.let(1 / row.sums(lambda x: x)[0])
            row.store(lambda x: x * scale)


class _SoftmaxOp(Operator):
    log: ClassVar[bool]

    def __init__(self, x: Tensor, axis: int = 1) -> None:
        node = float_input(x, "softmax")
        axis = axis_of(axis, node.ndim)
        super().__init__([x], {"axis": axis}, SoftmaxTask(node, axis, self.log))


class SoftmaxOp(_SoftmaxOp):
    log = False


class LogSoftmaxOp(_SoftmaxOp):
    log = True


def softmax(x: Tensor, axis: int = 1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    return SoftmaxOp(x, axis).outputs[0]


def logsoftmax(x: Tensor, axis: int = 1) -> Tensor:
    """`log(softmax(x))`, which stays finite where the softmax underflows."""
    return LogSoftmaxOp(x, axis).outputs[0]
