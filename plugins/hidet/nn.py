"""Callables that own weights."""

import hidet_ops.nn
from hidet_core import Module
from hidet_ops.nn import *  # noqa: F403

__all__ = ["Module"]
__all__ += hidet_ops.nn.__all__
