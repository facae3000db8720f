"""What building gives."""

from hidet_core import CompiledGraph, load_compiled_graph, save_compiled_graph
from hidet_core.runtime.compiled_app import CompiledApp, create_compiled_app, load_compiled_app, save_compiled_app
from hidet_core.runtime.compiled_function import CompiledFunction
from hidet_core.runtime.compiled_module import CompiledModule, load_compiled_module
from hidet_core.runtime.compiled_task import CompiledTask, load_compiled_task

__all__ = [
    "CompiledApp",
    "CompiledFunction",
    "CompiledGraph",
    "CompiledModule",
    "CompiledTask",
    "create_compiled_app",
    "load_compiled_app",
    "load_compiled_graph",
    "load_compiled_module",
    "load_compiled_task",
    "save_compiled_app",
    "save_compiled_graph",
]
