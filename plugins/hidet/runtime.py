"""What building gives."""

from hidet_core import CompiledGraph

__all__ = ["CompiledGraph"]
