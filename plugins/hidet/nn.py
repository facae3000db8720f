"""Callables that own weights."""

from hidet_core import Module

__all__ = ["Module"]
