"""What the author of an operator needs."""

from hidet_core import input_like

__all__ = ["input_like"]
