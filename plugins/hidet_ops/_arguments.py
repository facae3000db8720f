"""Operators' arguments in normal form: axes, per-axis settings, and numbers that stand for tensors."""

import operator
from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from hidet_core import DataType, HidetIndexError, HidetTypeError, HidetValueError, Tensor, TensorNode, input_like
from hidet_core.ir import Const, Dim, Expr, ExprLike, as_dim, promote, simplify

Axes: TypeAlias = int | Sequence[int]
Sizes: TypeAlias = Dim | Sequence[Dim]


def integer(value: Any, name: str) -> int:
    """A setting that must be known while compiling."""
    try:
        return operator.index(value.value if isinstance(value, Const) else value)  # type: ignore[arg-type]
    except TypeError:
        raise HidetTypeError(f"{name} must be an integer, not {value!r}") from None


def real(value: Any, name: str) -> float:
    """A setting that must be a number."""
    if not isinstance(value, Real):
        raise HidetTypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def scalar(value: Any, name: str) -> ExprLike:
    """A Python number if `value` is constant, or else a simplified expression of sizes."""
    if isinstance(value, Expr):
        value = simplify(value)
        return value.value if isinstance(value, Const) else value
    number = value.item() if isinstance(value, np.generic) else value
    if not isinstance(number, bool | int | float):
        raise HidetTypeError(f"{name} must be a number or an expression of sizes, not {type(value).__name__}")
    return number


def listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


class AxisError(HidetIndexError, HidetValueError):
    """An axis is both a setting of an operator and an index into a shape, so callers catch either."""


class AxisTypeError(AxisError, HidetTypeError):
    """It is not even an integer."""


def axis_of(axis: int, ndim: int) -> int:
    """`axis` counted from the front."""
    try:
        position = integer(axis, "an axis")
    except HidetTypeError as error:
        raise AxisTypeError(*error.args) from None
    if not -ndim <= position < ndim:
        raise AxisError(f"the axis {position} is out of range for a tensor of rank {ndim}")
    return position % ndim


def axes_of(axes: Axes | None, ndim: int) -> tuple[int, ...]:
    """Distinct axes counted from the front, in the given order. None stands for all."""
    positions = tuple(range(ndim) if axes is None else (axis_of(axis, ndim) for axis in listed(axes)))
    if len(set(positions)) < len(positions):
        raise HidetValueError(f"the axes {listed(axes)} must be distinct in a tensor of rank {ndim}")
    return positions


def amounts_of(values: Sizes, name: str) -> tuple[Dim, ...]:
    """One size or several. A string would be taken for the name of a size, which `padding="same"` does not mean."""
    if any(isinstance(value, str) for value in listed(values)):
        raise HidetTypeError(f"{name} must be given in numbers, not as {values!r}")
    return tuple(map(as_dim, listed(values)))


def per_axis(values: Sizes, count: int, name: str) -> tuple[Dim, ...]:
    """`count` sizes, from that many or from one for all."""
    sizes = amounts_of(values, name)
    if len(sizes) not in (1, count):
        raise HidetValueError(f"{name} must be one number or {count}, not {list(sizes)}")
    return sizes if len(sizes) == count else sizes * count


def replaced(items: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    """A shape or an index with the entry at `axis` replaced by any number of others."""
    return (*items[:axis], *new, *items[axis + 1 :])


def common_type(tensors: Iterable[Tensor | TensorNode]) -> DataType:
    return reduce(promote, (x.dtype for x in tensors))


def numeric_type(name: str, *tensors: TensorNode) -> DataType:
    """The type of a sum of products of `tensors`."""
    dtype = common_type(tensors)
    if dtype.is_boolean():
        raise HidetTypeError(f"{name} needs numbers, not booleans; cast them first")
    return dtype


def float_input(x: Tensor, name: str) -> TensorNode:
    """The node for an input of the operator `name`, which is defined on floats alone."""
    node = input_like(x, "x")
    if not node.dtype.is_float():
        raise HidetTypeError(f"{name} needs a floating-point tensor, not {x.signature()}")
    return node


def of_rank(x: Tensor, ndim: int, name: str) -> Tensor:
    if input_like(x, "x").ndim != ndim:
        raise HidetValueError(f"{name} needs a tensor of rank {ndim}, not {x.signature()}")
    return x


def one_of(value: str, choices: Collection[str], name: str) -> str:
    if value not in choices:
        raise HidetValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value
