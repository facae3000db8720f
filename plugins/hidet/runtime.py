"""What building gives."""

from hidet_core import CompiledGraph, load_compiled_graph, save_compiled_graph
from hidet_core.runtime.compiled_function import CompiledFunction
from hidet_core.runtime.compiled_module import CompiledModule, load_compiled_module

__all__ = [
    "CompiledFunction",
    "CompiledGraph",
    "CompiledModule",
    "load_compiled_graph",
    "load_compiled_module",
    "save_compiled_graph",
]
