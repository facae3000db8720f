"""Attention as one operator, so that a schedule or a library can claim it."""

import math

from hidet_core import (
    Guards,
    HidetTypeError,
    HidetValueError,
    Operator,
    Task,
    Tensor,
    compute,
    input_like,
)
from hidet_core.ir import Expr, accumulator_type, cast, select
from hidet_ops._arguments import common_type
from hidet_ops._indexing import broadcast_load
from hidet_ops.activation import define_softmax
from hidet_ops.matmul import define_matmul

__all__ = ["AttentionOp", "attention"]


class AttentionOp(Operator):
    """The mask, if there is one, is the fourth input."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, is_causal: bool = False) -> None:
        inputs = [q, k, v] if mask is None else [q, k, v, mask]
        nodes = [input_like(x, name) for x, name in zip(inputs, ("q", "k", "v", "mask"), strict=False)]
        queries, keys, values, *masks = nodes
        given = ", ".join(x.signature() for x in (q, k, v))
        if min(q.ndim, k.ndim, v.ndim) < 2:
            raise HidetValueError(f"attention needs q, k and v of rank 2 or more, not {given}")
        if not all(x.dtype.is_float() for x in (q, k, v)):
            raise HidetTypeError(f"attention needs floating-point q, k and v, not {given}")
        dtype, guards = common_type([q, k, v]), Guards()
        products = define_matmul(queries, keys, accumulator_type(dtype), guards)

        def score(*i: Expr) -> Expr:
            value = broadcast_load(products, i)
            for node in masks:
                entry = broadcast_load(node, i)
                value = select(entry, value, -math.inf) if node.dtype.is_boolean() else value + cast(entry, value.dtype)
            return select(i[-1] <= i[-2], value, -math.inf) if is_causal else value

        scores = compute("scores", guards.broadcast(products.shape, *(node.shape for node in masks)), score)
        y = define_matmul(define_softmax(scores, scores.ndim - 1), values, dtype, guards)
        super().__init__(inputs, {"is_causal": bool(is_causal)}, Task("attention", nodes, [y], guards=guards))


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
    """`softmax(q @ k + mask) @ v`: `k` is given transposed, and nothing is scaled.

    A boolean mask is true where a key takes part. With `is_causal`, query i sees the keys up to i.
    """
    return AttentionOp(q, k, v, mask, is_causal).outputs[0]
