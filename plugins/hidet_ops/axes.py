"""Axes as operators take them, for frontends that must reason about one before they call an operator."""

from hidet_ops._arguments import axes_of, axis_of

__all__ = ["axes_of", "axis_of"]
