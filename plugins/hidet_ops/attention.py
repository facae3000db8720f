"""Attention as one operator, so that a schedule or a library can claim it; and rotary embeddings."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from hidet_core import (
    Guards,
    HidetTypeError,
    HidetValueError,
    Operator,
    Task,
    Tensor,
    TensorNode,
    asarray,
    compute,
    input_like,
    reduce,
)
from hidet_core.ir import Dim, Expr, accumulator_type, as_dim, as_expr, cast, int64, primitives, select
from hidet_ops._arguments import float_input, numeric_type
from hidet_ops._indexing import broadcast_load
from hidet_ops.activation import define_softmax
from hidet_ops.axes import along
from hidet_ops.create import arange, assume
from hidet_ops.matmul import define_matmul
from hidet_ops.precision import widened
from hidet_ops.transform.extend import concat

__all__ = ["AttentionOp", "AttentionTask", "KeyLimitOp"]

ZeroRows: TypeAlias = Literal["masked", "nan"] | None


def _zeroed(weights: TensorNode, scores: TensorNode, rows: ZeroRows) -> TensorNode:
    if rows is None:
        return weights
    if rows == "nan":
        return compute("kept", weights.shape, lambda *i: select(primitives.isnan(weights[i]), 0, weights[i]))
    hidden = compute(
        "hidden", scores.shape[:-1], lambda *i: reduce(scores.shape[-1:], lambda j: scores[*i, j] == -math.inf, "and")
    )
    return compute("kept", weights.shape, lambda *i: select(hidden[i[:-1]], 0, weights[i]))


def _masked(score: Expr, entry: Expr) -> Expr:
    return select(entry, score, -math.inf) if entry.dtype.is_boolean() else score + cast(entry, score.dtype)


class AttentionTask(Task):
    """The inputs are q, k, v and perhaps a mask; `attrs` has `is_causal` and `zero_rows`.

    With `key_rows`, k has a row for each key, as v does, and is not transposed. If it is `limited`, the last input has
    the `limits` of a `KeyLimitOp`. `masks` and `limits` list those inputs, and so have one or none.
    """

    def __init__(
        self,
        nodes: list[TensorNode],
        is_causal: bool,
        zero_rows: ZeroRows,
        key_rows: bool = False,
        limited: bool = False,
    ) -> None:
        queries, keys, values, *rest = nodes
        self.masks, self.limits = (rest[:-1], rest[-1:]) if limited else (rest, [])
        if key_rows:
            *batch, length, head_dim = keys.shape
            keys = compute("columns", [*batch, head_dim, length], lambda *i: nodes[1][*i[:-2], i[-1], i[-2]])
        dtype, guards = numeric_type("attention", queries, keys, values), Guards()
        dots = define_matmul(queries, keys, accumulator_type(dtype), guards)

        def score(*i: Expr) -> Expr:
            value = self.masked(broadcast_load(dots, i), i)
            for node in self.limits:
                value = _masked(value, i[-1] < broadcast_load(node, i))
            return _masked(value, i[-1] <= i[-2]) if is_causal else value

        scores = compute("scores", guards.broadcast(dots.shape, *(node.shape for node in rest)), score)
        y = define_matmul(_zeroed(define_softmax(scores, scores.ndim - 1), scores, zero_rows), values, dtype, guards)
        attributes = {"is_causal": is_causal, "zero_rows": zero_rows} | ({"limited": True} if limited else {})
        super().__init__("attention", nodes, [y], attributes=attributes, guards=guards)

    def masked(self, score: Expr, indices: Sequence[Any]) -> Expr:
        """For schedules: the score at [..., query, key] after the mask, but not after `is_causal` or the limits."""
        return _masked(score, broadcast_load(self.masks[0], indices)) if self.masks else score

    def keys_seen(self, query: Sequence[Any], keys: Dim) -> Dim:
        """For schedules: how many of the first `keys` are left to the `query` by `is_causal` and the limits."""
        for node in self.limits:
            keys = primitives.min(keys, primitives.max(broadcast_load(node, [*query, as_expr(0)]), 0))
        return primitives.min(keys, query[-1] + 1) if self.attrs["is_causal"] else keys


class KeyLimitOp(Operator):
    """The mask that shows each query only its first `limits` [..., queries, 1] of the `keys`, and then only by `mask`.

    A fused kernel takes the limits instead, and never reads the keys beyond them.
    """

    def __init__(self, limits: Tensor, mask: Tensor | None = None, *, keys: Dim) -> None:
        inputs, guards = [limits] if mask is None else [limits, mask], Guards()
        nodes = [input_like(x, name) for x, name in zip(inputs, ("limits", "mask"), strict=False)]

        def element(*i: Expr) -> Expr:
            seen, entry = (
                i[-1] < broadcast_load(nodes[0], i),
                as_expr(True) if mask is None else broadcast_load(nodes[1], i),
            )
            return seen & entry if entry.dtype.is_boolean() else select(seen, entry, -math.inf)

        y = compute("y", guards.broadcast([keys], *(node.shape for node in nodes)), element)
        super().__init__(inputs, {"keys": keys}, Task("key_limit", nodes, [y], guards=guards))


class AttentionOp(Operator):
    """The mask, if there is one, is the fourth input."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        is_causal: bool = False,
        zero_rows: ZeroRows = None,
    ) -> None:
        inputs = [q, k, v] if mask is None else [q, k, v, mask]
        nodes: list[TensorNode] = [input_like(x, n) for x, n in zip(inputs, ("q", "k", "v", "mask"), strict=False)]
        given = ", ".join(x.signature() for x in (q, k, v))
        if min(q.ndim, k.ndim, v.ndim) < 2:
            raise HidetValueError(f"attention needs q, k and v of rank 2 or more, not {given}")
        if not all(x.dtype.is_float() for x in (q, k, v)):
            raise HidetTypeError(f"attention needs floating-point q, k and v, not {given}")
        if zero_rows not in (None, "masked", "nan"):
            raise HidetValueError(f"zero_rows must be None, 'masked' or 'nan', not {zero_rows!r}")
        task = AttentionTask(nodes, bool(is_causal), zero_rows)
        super().__init__(inputs, task.attrs, task)

    def fused_inputs(self) -> tuple[list[Tensor], bool]:
        """The inputs of an `AttentionTask` with `key_rows`, and whether that is `limited`."""
        q, k, v, *masks = self.inputs
        if limited := bool(masks) and isinstance(masks[0].op, KeyLimitOp) and not masks[0].is_const:
            masks = masks[0].op.inputs[::-1]
        return [q, k.transpose(-2, -1), v, *masks], limited


def _key_limits(q: Tensor, key_lengths: Tensor, is_causal: bool) -> Tensor:
    if not isinstance(key_lengths, Tensor) or not key_lengths.dtype.is_integer():
        raise HidetTypeError(f"key_lengths must be a tensor of integers, not {key_lengths!r}")
    if key_lengths.ndim > min(1, q.ndim - 2):
        raise HidetValueError(f"key_lengths {list(key_lengths.shape)} needs one for each sequence of {q.signature()}")
    limits, queries = along(key_lengths.astype(int64), 0, q.ndim), q.shape[-2]
    return limits + along(arange(1 - queries, 1, device=q.device), 0, 2) if is_causal and queries != 1 else limits


def _grouped(x: Tensor, heads: Dim, groups: Dim) -> Tensor:
    """The heads that share keys get an axis of their own, along which the keys and values broadcast."""
    if x.ndim < 3:
        return x
    split = (groups, as_dim(heads // groups)) if x.shape[-3] == heads else (x.shape[-3], 1)
    return x.reshape([*x.shape[:-3], *split, *x.shape[-2:]])


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    is_causal: bool = False,
    *,
    zero_rows: ZeroRows = None,
    key_lengths: Tensor | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(q @ k + mask) @ v`: `k` is given transposed, and nothing is scaled. Leading axes broadcast.

    A boolean mask is true where a key takes part. With `is_causal`, query i sees the keys up to i. A query that sees
    no key gives NaN, or zeros if `zero_rows` is "masked"; with "nan", so does any query whose softmax is NaN.

    `key_lengths` is how many keys are valid, as in a KV cache: one integer, or one for each sequence along the first
    axis. With `is_causal`, the queries are then the last of those positions. With `enable_gqa`, axis -3 has the heads,
    and each head of `k` and `v` serves a run of consecutive heads of `q`.
    """
    if min(q.ndim, k.ndim) < (rank := 2 + bool(enable_gqa)):
        raise HidetValueError(f"attention needs q and k of rank {rank} or more, not {q.signature()}, {k.signature()}")
    inputs = [q, k, v, mask, None if key_lengths is None else _key_limits(q, key_lengths, is_causal)]
    if is_grouped := enable_gqa and k.shape[-3] not in (1, q.shape[-3]):
        heads, groups, guards = q.shape[-3], k.shape[-3], Guards()
        guards.require(heads % as_expr(groups) == 0, f"{heads} heads of queries must divide among {groups} of keys")
        inputs = [x if x is None else _grouped(x, heads, groups) for x in (assume(q, guards), *inputs[1:])]
    q, k, v, mask, limits = inputs  # type: ignore[assignment]
    if limits is not None:
        mask, is_causal = KeyLimitOp(limits, mask, keys=k.shape[-1]).outputs[0], False
    (y,) = AttentionOp(q, k, v, mask, is_causal, zero_rows).outputs
    return y.reshape([*y.shape[:-4], heads, *y.shape[-2:]]) if is_grouped else y


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """RoPE: rotate pairs along the last axis of `x`. The angles' `cos` and `sin` are [..., pairs], and broadcast.

    Element i is paired with i + pairs; or if `interleaved`, 2i with 2i + 1. Elements beyond the pairs are kept.
    """
    if min(x.ndim, cos.ndim) < 1 or cos.shape != sin.shape:
        given = ", ".join(each.signature() for each in (x, cos, sin))
        raise HidetValueError(f"rotary_embedding needs x, and cos and sin of one shape [..., pairs]; not {given}")
    (*outer, width), pairs, guards = float_input(x, "rotary_embedding").shape, cos.shape[-1], Guards()
    guards.require(2 * pairs <= width, f"{pairs} pairs do not fit in a head_dim of {width}")
    x, axis, rotated = assume(x, guards), -1 if interleaved else -2, as_dim(2 * pairs)
    # [a, b] becomes [a, b] * cos + [b, a] * [-sin, sin].
    parts = widened(x if rotated == width else x[..., :rotated])
    parts = parts.reshape([*outer, *((pairs, 2) if interleaved else (2, pairs))])
    swapped = parts[..., ::-1] if interleaved else parts[..., ::-1, :]
    signs = along(asarray([-1, 1], dtype=parts.dtype, device=x.device), axis, 2)
    y = parts * widened(cos).unsqueeze(axis) + swapped * (widened(sin).unsqueeze(axis) * signs)
    y = y.astype(x.dtype).reshape([*outer, rotated])
    return y if rotated == width else concat([y, x[..., rotated:]], -1)
