"""Attention as one operator, so that a schedule or a library can claim it."""

import math
from typing import Literal, TypeAlias

from hidet_core import (
    Guards,
    HidetTypeError,
    HidetValueError,
    Operator,
    Task,
    Tensor,
    TensorNode,
    compute,
    input_like,
    reduce,
)
from hidet_core.ir import Expr, accumulator_type, cast, primitives, select
from hidet_ops._arguments import numeric_type
from hidet_ops._indexing import broadcast_load
from hidet_ops.activation import define_softmax
from hidet_ops.matmul import define_matmul

__all__ = ["AttentionOp", "AttentionTask", "attention"]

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


class AttentionTask(Task):
    """The inputs are q, k, v and perhaps a mask; `attrs` has `is_causal` and `zero_rows`.

    With `key_rows`, k has a row for each key, as v does, and is not transposed.
    """

    def __init__(self, nodes: list[TensorNode], is_causal: bool, zero_rows: ZeroRows, key_rows: bool = False) -> None:
        queries, keys, values, *masks = nodes
        if key_rows:
            *batch, length, depth = keys.shape
            keys = compute("columns", [*batch, depth, length], lambda *i: nodes[1][*i[:-2], i[-1], i[-2]])
        dtype, guards = numeric_type("attention", queries, keys, values), Guards()
        products = define_matmul(queries, keys, accumulator_type(dtype), guards)

        def score(*i: Expr) -> Expr:
            value = broadcast_load(products, i)
            for node in masks:
                entry = broadcast_load(node, i)
                value = select(entry, value, -math.inf) if node.dtype.is_boolean() else value + cast(entry, value.dtype)
            return select(i[-1] <= i[-2], value, -math.inf) if is_causal else value

        scores = compute("scores", guards.broadcast(products.shape, *(node.shape for node in masks)), score)
        y = define_matmul(_zeroed(define_softmax(scores, scores.ndim - 1), scores, zero_rows), values, dtype, guards)
        attributes = {"is_causal": is_causal, "zero_rows": zero_rows}
        super().__init__("attention", nodes, [y], attributes=attributes, guards=guards)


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


def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, is_causal: bool = False, *, zero_rows: ZeroRows = None
) -> Tensor:
    """`softmax(q @ k + mask) @ v`: `k` is given transposed, and nothing is scaled. Leading axes broadcast.

    A boolean mask is true where a key takes part. With `is_causal`, query i sees the keys up to i. A query that sees
    no key gives NaN, or zeros if `zero_rows` is "masked"; with "nan", so does any query whose softmax is NaN.
    """
    return AttentionOp(q, k, v, mask, is_causal, zero_rows).outputs[0]
