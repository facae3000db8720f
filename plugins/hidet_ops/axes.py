"""Axes as operators take them, for frontends that must reason about one before they call an operator."""

from hidet_core import Tensor
from hidet_ops._arguments import axes_of, axis_of

__all__ = ["along", "axes_of", "axis_of"]


def along(x: Tensor, axis: int, ndim: int) -> Tensor:
    """The elements of `x`, shaped to broadcast along one axis of a tensor of rank `ndim`."""
    return x.reshape([x.size, *[1] * (ndim - axis_of(axis, ndim) - 1)])
