"""The types in which definitions of several steps compute, so that their result is rounded only once."""

from collections.abc import Callable
from typing import Any

from hidet_core import DataType
from hidet_core.ir import Expr, cast, float32, promote


def float_type(dtype: DataType) -> DataType:
    """The type of a result that is not a whole number."""
    return dtype if dtype.is_float() else float32


def widen(x: Expr) -> Expr:
    """`x` as a float of at least 32 bits."""
    return cast(x, promote(x.dtype, float32))


def widened(formula: Callable[..., Any]) -> Callable[..., Expr]:
    """`formula` of one element, computed in at least float32."""
    return lambda x, **attributes: cast(formula(widen(x), **attributes), float_type(x.dtype))
