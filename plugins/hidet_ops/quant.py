"""Operators on narrow types. A quantised tensor is integer values `q` and float scales: `w` is about their product."""

from typing import Any

from hidet_core import (
    Guards,
    HidetTypeError,
    HidetValueError,
    Operator,
    Task,
    Tensor,
    TensorNode,
    compute,
    data_type,
    input_like,
    reduce,
)
from hidet_core.ir import DTypeLike, Expr, cast, float32, int8, int16, int32, primitives, select
from hidet_ops._arguments import Axes, float_input
from hidet_ops.precision import widen
from hidet_ops.reduce import Reduction
from hidet_ops.transform import CastOp

__all__ = [
    "GroupedIntegerMatmulOp",
    "GroupedIntegerMatmulTask",
    "PrecisionCastOp",
    "QuantizedMatmulOp",
    "QuantizedMatmulTask",
    "SymmetricDequantizeOp",
    "SymmetricQuantizeOp",
]


class PrecisionCastOp(CastOp):
    """A rounding that a back end may skip.

    These surround one operator: to 16 bits on operands that are not weights, and to float32 on its result. Making each
    a cast to float32, and rebuilding the operators between, leaves a graph that computes in float32. So one from 16
    bits to the same type has a meaning too.
    """

    def __init__(self, x: Tensor, dtype: DTypeLike) -> None:
        if not (x.dtype.is_float() and data_type(dtype).is_float()):
            raise HidetTypeError(f"a precision cast is from one float type to another, not from {x.dtype} to {dtype}")
        super().__init__(x, dtype)


class SymmetricQuantizeOp(Operator):
    def __init__(self, w: Tensor, quant_type: DTypeLike = int8, dims: Axes = -1) -> None:
        node, kind = float_input(w, "symmetric_quantize"), data_type(quant_type)
        if kind not in (int8, int16):
            raise HidetTypeError(f"quant_type must be int8 or int16, not {kind}")
        over, limit = Reduction(node.shape, dims), kind.highest
        # Rounded to the type in which it is stored, so that values are quantised by the scale that dequantises them.
        step = over.define("step", lambda i: abs(widen(node[i])), "max", lambda peak: cast(peak / limit, node.dtype))

        def quantized(*i: Expr) -> Expr:
            size = widen(step[over.project(i)])
            nearest = primitives.round(select(size > 0, widen(node[i]) / size, 0))
            return cast(primitives.min(primitives.max(nearest, -limit), limit), kind)

        outputs = [compute("q", node.shape, quantized), compute("scale", over.shape, lambda *i: step[i])]
        super().__init__([w], {"quant_type": kind, "dims": over.dims}, Task("quantize", [node], outputs))


def symmetric_quantize(w: Tensor, quant_type: DTypeLike = "int8", dims: Axes = -1) -> tuple[Tensor, Tensor]:
    """`(q, scale)`. The scale has `w`'s type and lacks the axes `dims`; the largest magnitude gets the top value."""
    q, scale = SymmetricQuantizeOp(w, quant_type, dims).outputs
    return q, scale


class SymmetricDequantizeOp(Operator):
    def __init__(self, wq: Tensor, scale: Tensor, dims: Axes = -1) -> None:
        q, step, guards = input_like(wq, "wq"), float_input(scale, "the scale of symmetric_dequantize"), Guards()
        over = Reduction(q.shape, dims)
        reason = f"{wq.signature()} needs a scale of shape {list(over.shape)}, not {list(step.shape)}"
        guards.require(step.ndim == len(over.shape), reason)
        for size, wanted in zip(step.shape, over.shape, strict=True):
            guards.unify(size, wanted, reason)
        y = compute("y", q.shape, lambda *i: cast(q[i] * widen(step[over.project(i)]), step.dtype))
        super().__init__([wq, scale], {"dims": over.dims}, Task("dequantize", [q, step], [y], guards=guards))


def symmetric_dequantize(wq: Tensor, scale: Tensor, dims: Axes = -1) -> Tensor:
    """`wq * scale` in the scale's type: the inverse of `symmetric_quantize` over the same `dims`."""
    return SymmetricDequantizeOp(wq, scale, dims).outputs[0]


def _typed(x: Tensor, name: str, dtype: DTypeLike) -> TensorNode:
    node = input_like(x, name)
    if node.dtype is not dtype:
        raise HidetTypeError(f"{name} must be {dtype}, not {x.signature()}")
    return node


def _group_size(a: TensorNode, q: TensorNode, groups: object, guards: Guards) -> int:
    """How many steps of the sum in `a @ q` share a scale."""
    shapes = f"{list(a.shape)} and {list(q.shape)}"
    if not a.ndim or q.ndim != 2 or not isinstance(k_size := q.shape[0], int):
        raise HidetValueError(f"a quantised GEMM needs rows and a matrix of fixed K, not {shapes}")
    guards.unify(a.shape[-1], k_size, f"the inner sizes of {shapes} must be equal")
    if not isinstance(groups, int) or groups < 1 or k_size % groups:
        raise HidetValueError(f"K = {k_size} must divide into as many groups as there are scales, not {groups}")
    return k_size // groups


class QuantizedMatmulTask(Task):
    """`attrs["group"]` consecutive rows of `q` share a row of scales. Its values fit in `attrs["bits"]`."""

    def __init__(self, a: TensorNode, q: TensorNode, scales: TensorNode, bits: int) -> None:
        guards, reason = Guards(), f"the scales {list(scales.shape)} must be a matrix as wide as {list(q.shape)}"
        guards.require(scales.ndim == 2, reason)
        group = _group_size(a, q, scales.shape[0], guards)
        width = guards.unify(q.shape[1], scales.shape[1], reason)

        def element(*i: Expr) -> Expr:
            def term(g: Expr, j: Expr) -> Any:
                k = g * group + j
                return cast(a[*i[:-1], k], float32) * (cast(q[k, i[-1]], float32) * scales[g, i[-1]])

            return cast(reduce([scales.shape[0], group], term, "sum"), a.dtype)

        y, attributes = compute("y", [*a.shape[:-1], width], element), {"bits": bits, "group": group}
        super().__init__("quantized_matmul", [a, q, scales], [y], attributes=attributes, guards=guards)


class QuantizedMatmulOp(Operator):
    """`a @ (q * scales)` in the type of `a`, summed in float32.

    `a` is float [..., K], `q` int8 [K, N] and `scales` float32 [K / group, N]. With `bits` = 4 the values lie
    from -8 to 7, and a back end may pack them.
    """

    def __init__(self, a: Tensor, q: Tensor, scales: Tensor, bits: int = 8) -> None:
        if type(bits) is not int or bits not in (4, 8):
            raise HidetValueError(f"bits must be 4 or 8, not {bits!r}")
        nodes = float_input(a, "a quantised GEMM"), _typed(q, "q", int8), _typed(scales, "scales", float32)
        super().__init__([a, q, scales], {"bits": bits}, QuantizedMatmulTask(*nodes, bits))


class GroupedIntegerMatmulTask(Task):
    """`attrs["group"]` consecutive values in a row of the left operand share a scale."""

    def __init__(self, a: TensorNode, scales: TensorNode, q: TensorNode) -> None:
        guards, reason = Guards(), f"the scales {list(scales.shape)} must have a row for each of {list(a.shape)}"
        guards.require(scales.ndim == a.ndim > 0, reason)
        group = _group_size(a, q, scales.shape[-1], guards)
        rows = [guards.unify(m, n, reason) for m, n in zip(a.shape[:-1], scales.shape[:-1], strict=True)]

        def element(*i: Expr) -> Expr:
            def scaled(g: Expr) -> Any:
                def term(j: Expr) -> Any:
                    return cast(a[*i[:-1], g * group + j], int32) * cast(q[g * group + j, i[-1]], int32)

                return cast(reduce([group], term, "sum"), float32) * scales[*i[:-1], g]

            return reduce(scales.shape[-1:], scaled, "sum")

        y = compute("y", [*rows, q.shape[1]], element)
        super().__init__("grouped_integer_matmul", [a, scales, q], [y], attributes={"group": group}, guards=guards)


class GroupedIntegerMatmulOp(Operator):
    """`(a_q * a_scales) @ q` in float32. The sum within a group is an exact integer.

    `a_q` is int8 [..., K], `a_scales` float32 [..., K / group] and `q` int8 [K, N].
    """

    def __init__(self, a_q: Tensor, a_scales: Tensor, q: Tensor) -> None:
        a, scales = _typed(a_q, "a_q", int8), _typed(a_scales, "a_scales", float32)
        task = GroupedIntegerMatmulTask(a, scales, _typed(q, "q", int8))
        super().__init__([a_q, a_scales, q], {}, task)
