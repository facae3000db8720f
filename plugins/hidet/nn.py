"""Callables that own weights."""

from hidet_ops.nn import *
from hidet_ops.nn import __all__ as __all__
