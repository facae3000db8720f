"""What cuBLASLt is offered: a product of matrices, or of batches of them, with the tail `+ bias`, ReLU or GELU."""

from collections.abc import Iterator
from functools import partial
from itertools import product

from hidet_core import Operator, TensorPattern, op_pattern
from hidet_cublas.library import load
from hidet_cublas.lowerings import TYPES, lower_matmul
from hidet_offload import Composite, Match, PatternTable
from hidet_ops.activation import GeluOp, ReluOp
from hidet_ops.arithmetic import AddOp
from hidet_ops.matmul import MatmulOp

_ACTIVATIONS: dict[str, type[Operator]] = {"relu": ReluOp, "gelu": GeluOp}


def _check_types(match: Match) -> str | None:
    found = list(dict.fromkeys(x.dtype.name for x in (*match.inputs, *match.outputs)))
    if len(found) > 1 or found[0] not in TYPES:
        return f"its tensors must have one type, of {', '.join(TYPES)}; not {' and '.join(found)}"
    return None


def _check_matmul(match: Match) -> str | None:
    (y,) = match.outputs
    if min(x.ndim for x in match.inputs) < 2:
        return "an operand is a vector"
    for x in match.inputs:
        if (*[1] * (y.ndim - x.ndim), *x.shape[:-2]) not in (y.shape[:-2], (1,) * (y.ndim - 2)):
            return f"{x.signature()} is broadcast along some axes of the batch and not others, which no one stride says"
    return _check_types(match)


def _check_tail(match: Match) -> str | None:
    (y,), last = match.main.outputs, match.operators[-1]
    for bias in match.inputs[2:]:
        if [*[1] * (y.ndim - bias.ndim), *bias.shape] != [*[1] * (y.ndim - 1), y.shape[-1]]:
            return f"the constant {bias.signature()} is not one number for each column"
    if isinstance(last, GeluOp) and not last.attrs["approximate"]:
        return "the library's GELU is the approximation by tanh, and this is the exact one"
    return _check_types(match)


def _rows() -> Iterator[Composite]:
    """The longest tails first, and the bare operator last. Its check is inherited by the rest."""
    for bias, activation in product((True, False), (*_ACTIVATIONS, None)):
        pattern = op_pattern(MatmulOp, TensorPattern.tensors(2))
        if bias:
            pattern = op_pattern(AddOp, [pattern, TensorPattern.tensor(is_const=True)])
        if activation:
            pattern = op_pattern(_ACTIVATIONS[activation], [pattern])
        tail = ["bias"] * bias + ([activation] if activation else [])
        lowering = partial(lower_matmul, "_".join(reversed(tail)).upper() or "DEFAULT")
        yield Composite("_".join(["cublas.matmul", *tail]), pattern, _check_tail if tail else _check_matmul, lowering)


TABLE = PatternTable("cublas", list(_rows()), backend="cuda", load=load)
