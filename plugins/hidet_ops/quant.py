"""Symmetric quantisation: `w` is about `q * scale`, with one scale for each slice along `dims`."""

from hidet_core import Guards, HidetTypeError, Operator, Task, Tensor, compute, data_type, input_like
from hidet_core.ir import DTypeLike, Expr, cast, int8, int16, primitives, select
from hidet_ops._arguments import Axes, float_input
from hidet_ops._precision import widen
from hidet_ops.reduce import Reduction

__all__ = ["SymmetricDequantizeOp", "SymmetricQuantizeOp", "symmetric_dequantize", "symmetric_quantize"]


class SymmetricQuantizeOp(Operator):
    def __init__(self, w: Tensor, quant_type: DTypeLike = int8, dims: Axes = -1) -> None:
        node, kind = float_input(w, "symmetric_quantize"), data_type(quant_type)
        if kind not in (int8, int16):
            raise HidetTypeError(f"quant_type must be int8 or int16, not {kind}")
        over, limit = Reduction(node.shape, dims), kind.highest
        # Rounded to the type in which it is stored, so that the levels are those that dequantising will use.
        step = over.define("step", lambda i: abs(widen(node[i])), "max", lambda peak: cast(peak / limit, node.dtype))

        def level(*i: Expr) -> Expr:
            size = widen(step[over.project(i)])
            nearest = primitives.round(select(size > 0, widen(node[i]) / size, 0))
            return cast(primitives.min(primitives.max(nearest, -limit), limit), kind)

        outputs = [compute("q", node.shape, level), compute("scale", over.shape, lambda *i: step[i])]
        super().__init__([w], {"quant_type": kind, "dims": over.dims}, Task("quantize", [node], outputs))


def symmetric_quantize(w: Tensor, quant_type: DTypeLike = "int8", dims: Axes = -1) -> tuple[Tensor, Tensor]:
    """`(q, scale)`. The scale has `w`'s type and lacks the axes `dims`; the largest magnitude gets the top level."""
    q, scale = SymmetricQuantizeOp(w, quant_type, dims).outputs
    return q, scale


class SymmetricDequantizeOp(Operator):
    def __init__(self, wq: Tensor, scale: Tensor, dims: Axes = -1) -> None:
        levels, step, guards = input_like(wq, "wq"), float_input(scale, "the scale of symmetric_dequantize"), Guards()
        over = Reduction(levels.shape, dims)
        reason = f"{wq.signature()} needs a scale of shape {list(over.shape)}, not {list(step.shape)}"
        guards.require(step.ndim == len(over.shape), reason)
        for size, wanted in zip(step.shape, over.shape, strict=True):
            guards.unify(size, wanted, reason)
        y = compute("y", levels.shape, lambda *i: cast(levels[i] * widen(step[over.project(i)]), step.dtype))
        super().__init__([wq, scale], {"dims": over.dims}, Task("dequantize", [levels, step], [y], guards=guards))


def symmetric_dequantize(wq: Tensor, scale: Tensor, dims: Axes = -1) -> Tensor:
    """`wq * scale` in the scale's type: the inverse of `symmetric_quantize` over the same `dims`."""
    return SymmetricDequantizeOp(wq, scale, dims).outputs[0]
