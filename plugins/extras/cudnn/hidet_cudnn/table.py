"""What cuDNN is offered: a convolution with the tail `+ bias`, ReLU; attention; softmax and its logarithm."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import product

from hidet_core import Operator, Tensor, TensorPattern, op_pattern
from hidet_core.ir import is_static
from hidet_cudnn.library import load
from hidet_cudnn.lowerings import TYPES, four_axes, lower_attention, lower_conv, lower_softmax
from hidet_offload import Composite, Match, PatternTable
from hidet_ops.activation import LogSoftmaxOp, ReluOp, SoftmaxOp
from hidet_ops.arithmetic import AddOp
from hidet_ops.attention import AttentionOp
from hidet_ops.conv import ConvOp

_NARROW = ("float16", "bfloat16")
# The widths of a head that every GPU from sm_80 on takes, for one query as for many.
_HEAD_WIDTHS = range(8, 129, 8)


def _one_type(tensors: Sequence[Tensor], allowed: Collection[str]) -> str | None:
    found = list(dict.fromkeys(x.dtype.name for x in tensors))
    if len(found) > 1 or found[0] not in allowed:
        return f"its tensors must have one type, of {', '.join(allowed)}; not {' and '.join(found)}"
    return None


def _check_types(match: Match) -> str | None:
    return _one_type([*match.inputs, *match.outputs], TYPES)


def _check_conv(match: Match) -> str | None:
    x, w = match.inputs
    if x.ndim > 5 or not is_static(w.shape):
        return "it needs at most 3 spatial axes, and a weight of fixed size"
    if min(match.main.attrs["padding"]) < 0:
        return "it cannot crop"
    return _one_type([x, w], (*_NARROW, "float32"))


def _check_bias(match: Match) -> str | None:
    bias, (y,) = match.inputs[2], match.main.outputs
    if [*[1] * (y.ndim - bias.ndim), *bias.shape] != [1, y.shape[1], *[1] * (y.ndim - 2)]:
        return f"the constant {bias.signature()} is not one number for each channel"
    return _check_types(match)


def _check_relu(match: Match) -> str | None:
    (y,) = match.outputs
    return (
        "in float32, it may have no engine for a lone ReLU after 3 axes"
        if y.ndim == 5 and y.dtype.name == "float32"
        else None
    )


def _channels_last(match: Match) -> list[tuple[int, ...] | None]:
    last = (0, *range(2, match.outputs[0].ndim), 1)
    return [last, last, *[None] * len(match.inputs[2:]), last]


def _convolutions() -> Iterator[Composite]:
    """The longest tails first, and the bare operator last. Its check is inherited by the rest."""
    for bias, relu in product((True, False), repeat=2):
        pattern = op_pattern(ConvOp, TensorPattern.tensors(2))
        if bias:
            pattern = op_pattern(AddOp, [pattern, TensorPattern.tensor(is_const=True)])
        if relu:
            pattern = op_pattern(ReluOp, [pattern])
        check = _check_bias if bias else _check_relu if relu else _check_conv
        name = "cudnn.conv" + "_bias" * bias + "_relu" * relu
        yield Composite(name, pattern, check, partial(lower_conv, relu), _channels_last)


def _check_mask(mask: Tensor, k: Tensor) -> str | None:
    if mask.dtype.name not in (k.dtype.name, "float32"):
        return f"the mask must be one that is added, in {k.dtype} or float32; not {mask.signature()}"
    return None if four_axes(mask.shape)[-1] == k.shape[-1] else f"the mask {mask.signature()} is broadcast over keys"


def _check_attention(match: Match) -> str | None:
    (q, k, v, *masks), (y,) = match.inputs, match.outputs
    if reason := _one_type([q, k, v], _NARROW):
        return reason
    if not all(isinstance(size, int) and size in _HEAD_WIDTHS for size in (q.shape[-1], v.shape[-1])):
        return f"a head's width must be a fixed multiple of 8 up to 128, unlike {q.shape[-1]} and {v.shape[-1]}"
    if y.ndim > 4:
        return "it has more than 4 axes"
    stretched = q.shape[-2] != y.shape[-2] or k.shape[-1] != v.shape[-2]
    if stretched or any(four_axes(x.shape)[:2] != four_axes(y.shape)[:2] for x in (q, k, v)):
        return "its queries, keys or values are broadcast"
    return _check_mask(masks[0], k) if masks else None


def _key_rows(match: Match) -> list[tuple[int, ...] | None]:
    *batch, depth, keys = range(match.inputs[1].ndim)
    return [None, (*batch, keys, depth), *[None] * len(match.inputs[2:]), None]


def _attention(name: str, inputs: int) -> Composite:
    pattern = op_pattern(AttentionOp, TensorPattern.tensors(inputs))
    return Composite(f"cudnn.{name}", pattern, _check_attention, lower_attention, _key_rows)


def _softmax(name: str, kind: type[Operator]) -> Composite:
    pattern = op_pattern(kind, TensorPattern.tensors(1))
    return Composite(f"cudnn.{name}", pattern, _check_types, partial(lower_softmax, kind is LogSoftmaxOp))


TABLE = PatternTable(
    "cudnn",
    [
        *_convolutions(),
        _attention("attention_mask", 4),
        _attention("attention", 3),
        _softmax("softmax", SoftmaxOp),
        _softmax("log_softmax", LogSoftmaxOp),
    ],
    backend="cuda",
    load=load,
)
