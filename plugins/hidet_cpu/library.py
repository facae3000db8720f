"""Load a graph's kernels, from the cache or from memory, and launch plans on them."""

import ctypes
import itertools
import os
import tempfile
import threading
from collections.abc import Callable, Mapping
from ctypes import Array, c_double, c_int64, c_void_p
from functools import partial
from pathlib import Path

from hidet_core import Binary, BuildError, Plan, UnsupportedError, program, usable_cores
from hidet_cpu.architectures import find_target, lacking
from hidet_cpu.calls import Sites
from hidet_offload import LibraryCalls

KERNELS, RUNTIME = "kernels.so", "runtime.so"
# The version of abi.h and of the table that run.c reads. Saved code brings its own runtime, and keeps its version.
ABI = 1

# Code is never unloaded, so equal code is loaded once.
_loaded: dict[bytes, ctypes.CDLL] = {}
_runtimes: dict[int, ctypes.CDLL] = {}
_lock = threading.Lock()
_serial = itertools.count()


def _unlock_in_child() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)


def _from_memory(code: bytes) -> ctypes.CDLL:
    if not hasattr(os, "memfd_create") or not os.path.isdir("/proc/self/fd"):
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(code)
            file.flush()
            return ctypes.CDLL(file.name)
    with open(os.memfd_create("hidet"), "wb") as memory:
        memory.write(code)
        memory.flush()
        # The loader takes an equal path for the same library, and descriptors are reused. So count in the path.
        detour = f"{next(_serial):b}".replace("0", "/").replace("1", "./")
        return ctypes.CDLL(f"/proc/self/./fd/{detour}{memory.fileno()}")


class CpuLibrary:
    """`paths` says where the binary's files lie, if they were just built. Nothing is loaded until it is needed."""

    def __init__(self, binary: Binary, paths: Mapping[str, Path] = {}) -> None:
        if binary.details["abi"] > ABI:
            raise UnsupportedError("the code was saved by a newer CPU back end; upgrade hidet-core")
        self._binary, self._paths = binary, paths

    @property
    def folder(self) -> Path:
        return self._paths[KERNELS].parent

    def binary(self) -> Binary:
        return self._binary

    def _load(self, name: str) -> ctypes.CDLL:
        code, path = self._binary.files[name], self._paths.get(name)
        if code not in _loaded:
            try:
                _loaded[code] = ctypes.CDLL(str(path)) if path and path.exists() else _from_memory(code)
            except OSError as error:
                remedy = (
                    "HIDET_CACHE_DIR must allow execution" if path else "build it with a C library no newer than this"
                )
                raise BuildError(f"cannot load compiled code: {error}; {remedy}") from None
        return _loaded[code]

    def open(self) -> tuple[ctypes.CDLL, ctypes.CDLL]:
        """The kernels; and the plan runner with its thread pool, of which the process has one for all its graphs."""
        if missing := lacking(self._binary.requires):
            raise UnsupportedError(f"the code is for {self._binary.arch}, and this machine lacks {missing}")
        with _lock:
            if (abi := self._binary.details["abi"]) not in _runtimes:
                runtime = self._load(RUNTIME)
                runtime.hidet_run.restype = c_int64  # its arguments are ctypes already, and `argtypes` cost time
                runtime.hidet_borrow.argtypes, runtime.hidet_borrow.restype = [c_void_p], c_void_p
                runtime.hidet_start(c_int64(usable_cores()))
                _runtimes[abi] = runtime
            return self._load(KERNELS), _runtimes[abi]

    def _sites(self, plan: Plan) -> tuple[Callable[[], Sites], ctypes.CDLL]:
        """A maker of the plan's entries, and the runtime."""
        (library, runtime), names = self.open(), self._binary.details["kernels"]
        kernels = [ctypes.cast(library[name], c_void_p).value or 0 for name in names]
        calls = LibraryCalls(plan, partial(find_target, self._binary.arch))
        return partial(Sites, plan, kernels, calls, runtime), runtime

    def interpreter(self, plan: Plan) -> Callable[[int], program.Machine] | None:
        from hidet_cpu.interpreter import interpreter  # noqa: PLC0415 - most plans have no program

        return interpreter(plan, *self._sites(plan))

    def launcher(self, plan: Plan) -> Callable[..., tuple[int, int] | None]:
        (new_sites, runtime), steps = self._sites(plan), len(plan.steps)

        def new_run() -> Callable[..., int]:
            sites = new_sites()
            words = [
                word
                for entry, step in zip(sites.entries, plan.steps, strict=True)
                for word in (entry, len(step.buffers), len(step.sizes), *step.buffers, *step.sizes)
            ]
            return partial(sites.around(runtime.hidet_run), (c_int64 * len(words))(*words), c_int64(steps))

        run = _one_for_each_caller(new_run) if any(step.call for step in plan.steps) else new_run()

        def launch(
            addresses: "Array[c_void_p]", sizes: "Array[c_int64]", seconds: "Array[c_double] | None"
        ) -> tuple[int, int] | None:
            result = run(addresses, sizes, seconds)  # ctypes releases the GIL
            return ((result >> 8) - 1, result & 0xFF) if result else None

        return launch


def _one_for_each_caller(new: Callable[[], Callable[..., int]]) -> Callable[..., int]:
    idle: list[Callable[..., int]] = []

    def run(*arguments: object) -> int:
        try:
            own = idle.pop()
        except IndexError:
            own = new()
        try:
            return own(*arguments)
        finally:
            idle.append(own)

    return run
