"""Callables that own weights."""

import hidet_ops.nn
from hidet_ops.nn import *

__all__ = hidet_ops.nn.__all__
