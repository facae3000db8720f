"""Compiled script modules, tasks and apps. Loading and running them does not import the language itself."""

from hidet_lang.runtime.app import CompiledApp, create_compiled_app, load_compiled_app, save_compiled_app
from hidet_lang.runtime.contents import saved_contents
from hidet_lang.runtime.function import CompiledFunction
from hidet_lang.runtime.module import CompiledModule, load_compiled_module
from hidet_lang.runtime.task import CompiledTask, load_compiled_task

__all__ = [
    "CompiledApp",
    "CompiledFunction",
    "CompiledModule",
    "CompiledTask",
    "create_compiled_app",
    "load_compiled_app",
    "load_compiled_module",
    "load_compiled_task",
    "save_compiled_app",
    "saved_contents",
]
