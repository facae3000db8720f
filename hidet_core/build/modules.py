"""Hand-written kernels: what the core needs of a script module, and where a built one is kept."""

import hashlib
import shutil
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from hidet_core.cache.store import cached
from hidet_core.ir.task import Task
from hidet_core.runtime.compiled_module import CompiledModule


class KernelModule(ABC):
    """What a task's `implement_cpu` returns. `str` gives all of its text. The kernel language has the only one."""

    @abstractmethod
    def kernel_for(self, task: Task, backend: str) -> Any:
        """What a schedule would return: its launch function, on the task's inputs and then its outputs."""


def cache_home(module: CompiledModule) -> Path:
    """The module's folder in the cache."""
    with tempfile.TemporaryDirectory(prefix="hidet-module-") as draft:
        module.save(draft)
        key = [hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(Path(draft).iterdir())]
        return cached("modules", key, lambda folder: shutil.copytree(draft, folder, dirs_exist_ok=True))
