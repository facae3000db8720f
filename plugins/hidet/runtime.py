"""What building gives."""

from hidet_core import CompiledGraph, load_compiled_graph, save_compiled_graph

__all__ = ["CompiledGraph", "load_compiled_graph", "save_compiled_graph"]
