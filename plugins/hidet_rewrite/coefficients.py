"""Gather constant factors and terms, so that they are combined once and not in every run. This folds batch norms:

    ((conv(x, w) + b) * s + t) * g + h   ->   conv(x, w * s * g) + (((b * s + t) * g) + h)

A factor moves past a term only into a product that is already there. Spreading it over `(x - mean) * s` alone would
round `x * s` before the subtraction, and lose the digits that a large mean hides.

These rules change the order of roundings, so they leave 16-bit floats alone; and literals too, where their values
show that a model counts on that order. A weight's values cannot be read, and are taken to be ordinary.
"""

import itertools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from hidet_core import Guards, Tensor, TensorPattern, known_values
from hidet_core.ir import Const, float32, float64, volume
from hidet_ops.arithmetic import MultiplyOp
from hidet_ops.conv import ConvOp, ConvTransposeOp
from hidet_ops.matmul import MatmulOp
from hidet_rewrite.rule import Rule, apply

# These work on patterns and on tensors alike.
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}
# Adding a large number and taking it away again is a way to round.
_MAX_TERM = 2.0**10
_MAX_FACTOR = 2.0**16
# In `(x - mean) + b` the subtraction may be exact, and `b - mean` is not. A product was rounded as much already.
_SMALL_TERM = 2.0**3

# From a product, its weight and a factor: the last two in shapes that line up, if the weight can take the factor.
Alignment: TypeAlias = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor] | None]


def _magnitudes(*constants: Tensor) -> list[float]:
    """Of the floats that can be read."""
    values = [value for c in constants if c.dtype.is_float() for value in known_values(c) or ()]
    return [abs(value.value) for value in values if isinstance(value, Const)]


def _can_reorder(y: Tensor, *operands: Tensor) -> bool:
    exact_or_wide = y.dtype.is_integer() or y.dtype in (float32, float64)
    return exact_or_wide and all(x.dtype is y.dtype for x in operands)


def _is_ordinary(factor: Tensor, sign: str) -> bool:
    if sign == "/" and not factor.dtype.is_float():
        return False
    return all(1 / _MAX_FACTOR <= size <= _MAX_FACTOR or (size == 0 and sign == "*") for size in _magnitudes(factor))


def _stays_small(a: Tensor, b: Tensor) -> bool:
    """Whether combining the two makes nothing larger than they are, as a row and a column would."""
    return bool(volume(Guards().broadcast(a.shape, b.shape)) <= max(a.size, b.size))


def _gathered_terms(first: str, second: str) -> Rule:
    inner, outer, combine = (_ARITHMETIC[sign] for sign in (first, second, "+" if first == second else "-"))

    def target(y: Tensor, x: Tensor, a: Tensor, b: Tensor) -> Tensor | None:
        rounded = type(x.op) in _PRODUCTS
        readable = known_values(a) is not None and known_values(b) is not None
        moderate = all(size <= (_MAX_TERM if rounded else _SMALL_TERM) for size in _magnitudes(a, b))
        safe = y.dtype.is_integer() or (moderate and (rounded or readable))
        return inner(x, combine(a, b)) if safe and _can_reorder(y, x, a, b) and _stays_small(a, b) else None

    return Rule(f"(x {first} a) {second} b", lambda x, a, b: outer(inner(x, a), b), target, constant="a b")


def _varies_only_along(factor: Tensor, axis: int) -> bool:
    """`axis` counts from the end, as broadcasting does."""
    return all(size == 1 for position, size in enumerate(factor.shape, -factor.ndim) if position != axis)


def _reshaped(x: Tensor, *shape: Any) -> Tensor:
    return x if x.shape == shape else x.reshape(shape)


def _align_elementwise(product: Tensor, w: Tensor, factor: Tensor) -> tuple[Tensor, Tensor] | None:
    # If one factor grows and the other shrinks, an overflow or underflow between them would go missing.
    sizes = _magnitudes(w, factor)
    opposed = min(sizes, default=1) < 1 < max(sizes, default=1)
    return (w, factor) if _is_ordinary(w, "*") and not opposed and _stays_small(w, factor) else None


def _align_matmul(product: Tensor, w: Tensor, factor: Tensor) -> tuple[Tensor, Tensor] | None:
    fits = factor.size == 1 or (w.ndim > 1 and _varies_only_along(factor, -1) and factor.size == w.shape[-1])
    return (w, _reshaped(factor, factor.size)) if fits else None


def _is_per_channel(product: Tensor, factor: Tensor) -> bool:
    return _varies_only_along(factor, 1 - product.ndim) and factor.size in (1, product.shape[1])


def _align_conv(product: Tensor, w: Tensor, factor: Tensor) -> tuple[Tensor, Tensor] | None:
    return (w, _reshaped(factor, factor.size, *[1] * (w.ndim - 1))) if _is_per_channel(product, factor) else None


def _align_conv_transpose(product: Tensor, w: Tensor, factor: Tensor) -> tuple[Tensor, Tensor] | None:
    if not _is_per_channel(product, factor):
        return None
    # The weight is [channels, filters / groups, *kernel], so a filter is a group of axis 0 and a place on axis 1.
    groups, (channels, filters, *kernel) = product.op.attrs["groups"], w.shape
    places = (1, 1, 1) if factor.size == 1 else (groups, 1, filters)
    return w.reshape([groups, channels // groups, filters, *kernel]), factor.reshape([*places, *[1] * len(kernel)])


_PRODUCTS: dict[type, Alignment] = {
    MultiplyOp: _align_elementwise,
    MatmulOp: _align_matmul,
    ConvOp: _align_conv,
    ConvTransposeOp: _align_conv_transpose,
}


def _absorbed_factor(op_class: type, term_sign: str | None, sign: str) -> Rule:
    """`op(x, w) * s`, or with a term between: `(op(x, w) + b) * s`."""
    scale = _ARITHMETIC[sign]

    def scaled(y: Tensor, x: Tensor, w: Tensor, s: Tensor, product: Tensor) -> Tensor | None:
        if not (_can_reorder(y, x, w, s) and _is_ordinary(s, sign) and w.size):
            return None
        if (aligned := _PRODUCTS[op_class](product, w, s)) is None:
            return None
        weight = scale(*aligned)
        weight = weight if op_class is MultiplyOp else _reshaped(weight, *w.shape)
        result: Tensor = op_class(x, weight, **product.op.attrs).outputs[0]
        return result

    def plain(x: TensorPattern, w: TensorPattern, s: TensorPattern) -> list[TensorPattern]:
        return [scale(product := apply(op_class, x, w), s), product]

    name = f"{op_class.__name__.removesuffix('Op')}(x, w)"
    if term_sign is None:
        return Rule(f"{name} {sign} s", plain, scaled, constant="w s")
    shift = _ARITHMETIC[term_sign]

    def shifted(x: TensorPattern, w: TensorPattern, b: TensorPattern, s: TensorPattern) -> list[TensorPattern]:
        return [scale(shift(product := apply(op_class, x, w), b), s), product]

    def target(y: Tensor, x: Tensor, w: Tensor, b: Tensor, s: Tensor, product: Tensor) -> Tensor | None:
        safe = _can_reorder(y, b) and _stays_small(b, s) and all(size <= _MAX_TERM for size in _magnitudes(b))
        result = scaled(y, x, w, s, product) if safe else None
        return None if result is None else shift(result, scale(b, s))

    return Rule(f"({name} {term_sign} b) {sign} s", shifted, target, constant="w b s")


RULES = [
    *itertools.starmap(_gathered_terms, itertools.product("+-", "+-")),
    *(
        _absorbed_factor(op_class, term_sign, sign)
        for op_class, term_sign, sign in itertools.product(_PRODUCTS, [None, "+", "-"], "*/")
        # A division can undo the multiplication before it, which `_align_elementwise` could not tell from sizes.
        if (op_class, sign) != (MultiplyOp, "/")
    ),
]
