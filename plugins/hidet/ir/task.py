"""The definition of one operator."""

from hidet_core import Task

__all__ = ["Task"]
