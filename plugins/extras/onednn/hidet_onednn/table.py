"""What oneDNN is offered: softmax, and a convolution or a product with the tail `+ bias`, `+ tensor`, activation."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

from hidet_core import Operator, TensorPattern, op_pattern
from hidet_core.ir import float32, is_static
from hidet_offload import Composite, Match, PatternTable
from hidet_onednn.library import load
from hidet_onednn.lowerings import Tail, lower_conv, lower_matmul, lower_softmax
from hidet_ops.activation import GeluOp, LogSoftmaxOp, Relu6Op, ReluOp, SiluOp, SoftmaxOp
from hidet_ops.arithmetic import AddOp
from hidet_ops.conv import ConvOp
from hidet_ops.matmul import MatmulOp

_MOST_AXES = 12
_ACTIVATIONS: dict[str, type[Operator]] = {"relu": ReluOp, "relu6": Relu6Op, "gelu": GeluOp, "silu": SiluOp}


def _check_types(match: Match) -> str | None:
    for x in (*match.inputs, *match.outputs):
        if x.dtype is not float32 or x.ndim > _MOST_AXES:
            return f"only float32 of up to {_MOST_AXES} axes is offloaded, not {x.signature()}"
    return None


def _check_conv(match: Match) -> str | None:
    (x, w), attrs = match.inputs, match.main.attrs
    if x.ndim > 5 or not is_static(w.shape):
        return "it needs at most 3 spatial axes, and a weight of fixed size"
    if min(attrs["padding"]) < 0:
        return "it cannot crop"
    return _check_types(match)


def _check_matmul(match: Match) -> str | None:
    return "an operand is a vector" if min(x.ndim for x in match.inputs) < 2 else _check_types(match)


def _check_tail(tail: Tail, channels: int, match: Match) -> str | None:
    (y,), addends = match.outputs, list(match.inputs[2:])
    if y.shape != match.main.outputs[0].shape:
        return "its tail broadcasts the result"
    if tail.bias:
        bias = addends.pop(0)
        expected = [size if axis == channels % y.ndim else 1 for axis, size in enumerate(y.shape)]
        if [*[1] * (y.ndim - bias.ndim), *bias.shape] != expected:
            return f"the constant {bias.signature()} is not one number for each channel"
    if tail.add and addends[0].shape != y.shape:
        return f"the addend {addends[0].signature()} is broadcast"
    return _check_types(match)


def _channels_last(tail: Tail, match: Match) -> list[tuple[int, ...] | None]:
    last = (0, *range(2, match.outputs[0].ndim), 1)
    return [last, None, *[None] * tail.bias, *[last] * tail.add, last]


def _family(name: str, main: type[Operator], check: Callable[[Match], str | None]) -> Iterator[Composite]:
    """The longest tails first, and the bare operator last. Its check is inherited by the rest."""
    for bias, add, activation in product((True, False), (True, False), (*_ACTIVATIONS, None)):
        tail, pattern = Tail(bias, add, activation), op_pattern(main, TensorPattern.tensors(2))
        if bias:
            pattern = op_pattern(AddOp, [pattern, TensorPattern.tensor(is_const=True)])
        if add:
            pattern = op_pattern(AddOp, [pattern, TensorPattern.tensor()])
        if activation:
            pattern = op_pattern(_ACTIVATIONS[activation], [pattern])
        parts = ["bias"] * bias + ["add"] * add + ([activation] if activation else [])
        yield Composite(
            "_".join([f"onednn.{name}", *parts]),
            pattern,
            partial(_check_tail, tail, 1 if main is ConvOp else -1) if parts else check,
            partial(lower_conv if main is ConvOp else lower_matmul, tail),
            partial(_channels_last, tail) if main is ConvOp else None,
        )


def _softmax(name: str, kind: type[Operator]) -> Composite:
    pattern = op_pattern(kind, TensorPattern.tensors(1))
    return Composite(f"onednn.{name}", pattern, _check_types, partial(lower_softmax, kind is LogSoftmaxOp))


TABLE = PatternTable(
    "onednn",
    [
        *_family("conv", ConvOp, _check_conv),
        *_family("matmul", MatmulOp, _check_matmul),
        _softmax("softmax", SoftmaxOp),
        _softmax("log_softmax", LogSoftmaxOp),
    ],
    backend="cpu",
    load=load,
)
