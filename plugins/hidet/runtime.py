"""What building gives."""

from hidet_core import CompiledGraph, load_compiled_graph, save_compiled_graph
from hidet_lang.runtime import (
    CompiledApp,
    CompiledFunction,
    CompiledModule,
    CompiledTask,
    create_compiled_app,
    load_compiled_app,
    load_compiled_module,
    load_compiled_task,
    save_compiled_app,
)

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
