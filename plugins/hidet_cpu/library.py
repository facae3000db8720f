"""Gather a graph's kernels into one shared library, load it, and launch plans on it."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from ctypes import Array, c_double, c_int64, c_void_p
from pathlib import Path

from hidet_core import BuildError, Plan, Target, usable_cores
from hidet_core.ir import float32
from hidet_cpu.architectures import ARCHITECTURES
from hidet_cpu.codegen.kernel import Source
from hidet_cpu.toolchain import LIBRARY, build_library, support_files

_HEADERS = ("abi.h", "scalar.h", "vector.h", "vector_math.h")

# A unit costs a compiler start and its own copy of the helpers; many units keep every core busy to the end.
_BYTES_PER_UNIT = 60_000

_runtime: ctypes.CDLL | None = None
_runtime_lock = threading.Lock()


def _load(folder: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(folder / LIBRARY))
    except OSError as error:
        raise BuildError(f"cannot load compiled code: {error}; HIDET_CACHE_DIR must allow execution") from None


def runtime() -> ctypes.CDLL:
    """The plan runner and its thread pool. There is one in the process, whatever the number of graphs."""
    global _runtime
    with _runtime_lock:
        if _runtime is None:
            loaded = _load(build_library("runtime", support_files("abi.h", "pool.h", "pool.c", "run.c"), ["-pthread"]))
            loaded.hidet_run.argtypes = [c_void_p, c_int64, c_void_p, c_void_p, c_void_p]
            loaded.hidet_run.restype = c_int64
            loaded.hidet_start(c_int64(usable_cores()))
            _runtime = loaded
    return _runtime


def _units(sources: Sequence[Source]) -> list[list[Source]]:
    units: list[list[Source]] = [[]]
    for source in {source.name: source for source in sources}.values():
        if sum(len(other.text) for other in units[-1]) > _BYTES_PER_UNIT:
            units.append([])
        units[-1].append(source)
    return units


def _unit_text(sources: Sequence[Source], target: Target) -> str:
    shared = dict.fromkeys(definition for source in sources for definition in source.shared)
    head = f'#define HIDET_LANES {target.lanes(float32)}\n#include "vector_math.h"'
    return "\n\n".join([head, *shared, *(source.text for source in sources)]) + "\n"


class CpuLibrary:
    def __init__(self, sources: Sequence[Source], target: Target, advance: Callable[[int], object]) -> None:
        units = {f"kernels{i}.c": unit for i, unit in enumerate(_units(sources))}
        files = support_files(*_HEADERS) | {name: _unit_text(unit, target) for name, unit in units.items()}
        self._run = runtime().hidet_run
        flags = ARCHITECTURES[target.arch].flags
        self.folder = build_library("kernels", files, flags, lambda name: advance(len(units[name])))
        library = _load(self.folder)
        self._addresses = [ctypes.cast(library[source.name], c_void_p).value or 0 for source in sources]

    def launcher(self, plan: Plan) -> Callable[..., tuple[int, int] | None]:
        words = [
            word
            for step in plan.steps
            for word in (self._addresses[step.kernel], len(step.buffers), len(step.sizes), *step.buffers, *step.sizes)
        ]
        table, steps, run = (c_int64 * len(words))(*words), len(plan.steps), self._run

        def launch(
            addresses: "Array[c_void_p]", sizes: "Array[c_int64]", seconds: "Array[c_double] | None"
        ) -> tuple[int, int] | None:
            result = run(table, steps, addresses, sizes, seconds)  # ctypes releases the GIL
            return ((result >> 8) - 1, result & 0xFF) if result else None

        return launch
