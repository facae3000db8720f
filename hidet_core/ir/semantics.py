"""What each primitive of an expression means, as a NumPy function. Back ends must agree with this table.

Integer arithmetic wraps. Integer division by zero gives 0 and leaves the dividend as the remainder; an operator
that must refuse it says so with `fail`. `min` and `max` propagate NaN.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


@frozen
class Primitive:
    """`operands` is what it accepts (other numbers are cast for "float" and "bool"); a predicate yields booleans."""

    apply: Callable[..., Any]
    operands: Literal["any", "float", "bits", "bool"] = "any"
    predicate: bool = False


def _is_integer(x: Array) -> bool:
    return x.dtype.kind in "iu"


def _fmod(a: Array, b: Array) -> Any:
    return np.where(b == 0, a, np.fmod(a, b)) if _is_integer(a) else np.fmod(a, b)


def _mod(a: Array, b: Array) -> Any:
    return np.where(b == 0, a, np.mod(a, b)) if _is_integer(a) else np.mod(a, b)


def _divide(a: Array, b: Array) -> Any:
    return (a - _fmod(a, b)) // b if _is_integer(a) else a / b


def _power(a: Array, b: Array) -> Any:
    if not _is_integer(a):
        return np.float_power(a, b)  # np.power takes sqrt for 0.5, which differs from pow at -0 and -inf
    # A negative exponent truncates to 0, except on 1 and -1, where only its parity matters.
    return np.where((b < 0) & (a != 1) & (a != -1), 0, np.power(a, np.where(b < 0, b & 1, b)))


_FLOAT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("sqrt", "exp", "expm1", "log", "log2", "log10", "log1p")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "ceil", "trunc")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    "round": np.rint,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
}

PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive(np.add),
    "sub": Primitive(np.subtract),
    "mul": Primitive(np.multiply),
    "div": Primitive(_divide),  # truncates on integers
    "fmod": Primitive(_fmod),  # has the dividend's sign
    "floordiv": Primitive(np.floor_divide),
    "mod": Primitive(_mod),  # has the divisor's sign
    "pow": Primitive(_power),
    "min": Primitive(np.minimum),
    "max": Primitive(np.maximum),
    "neg": Primitive(np.negative),
    "abs": Primitive(np.abs),
    "eq": Primitive(np.equal, predicate=True),
    "ne": Primitive(np.not_equal, predicate=True),
    "lt": Primitive(np.less, predicate=True),
    "le": Primitive(np.less_equal, predicate=True),
    "and": Primitive(np.logical_and, "bool"),
    "or": Primitive(np.logical_or, "bool"),
    "not": Primitive(np.logical_not, "bool"),
    "bitand": Primitive(np.bitwise_and, "bits"),
    "bitor": Primitive(np.bitwise_or, "bits"),
    "bitxor": Primitive(np.bitwise_xor, "bits"),
    "invert": Primitive(np.invert, "bits"),
    "shl": Primitive(np.left_shift, "bits"),  # shifting by the width or more shifts everything out
    "shr": Primitive(np.right_shift, "bits"),
    **{name: Primitive(function, "float") for name, function in _FLOAT_FUNCTIONS.items()},
}


def apply(op: str, args: list[Array], dtype: np.dtype[Any]) -> Array:
    """Compute a primitive. Booleans count as 0 and 1, and 16-bit floats are computed in float32 and rounded."""
    primitive = PRIMITIVES[op]
    given = args[0].dtype
    if given.kind == "b" and primitive.operands == "any":
        args = [arg.astype(np.int8) for arg in args]
    elif given.itemsize == 2 and given.kind not in "iu":
        args = [arg.astype(np.float32) for arg in args]
    with np.errstate(all="ignore"):
        return np.asarray(primitive.apply(*args)).astype(dtype, copy=False)


def convert(x: Array, dtype: np.dtype[Any]) -> Array:
    """Cast. A float truncates towards zero and then wraps; NaN and values beyond 64 bits give an arbitrary integer."""
    with np.errstate(all="ignore"):
        if dtype.kind in "iu" and x.dtype.kind not in "iub":
            whole = x.astype(np.int64)
            x = np.where(x < 0, whole.astype(dtype), x.astype(dtype)) if dtype == np.uint64 else whole
        return x.astype(dtype, copy=False)
