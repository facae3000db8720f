"""Load a graph's kernels, and run plans on them."""

import _ctypes
import ctypes
import itertools
import os
import tempfile
import weakref
from collections.abc import Callable
from ctypes import Array, c_double, c_int64, c_void_p
from functools import partial
from pathlib import Path

from hidet_core import Binary, BuildError, UnsupportedError, fork_safe_lock, usable_cores
from hidet_core.runtime import Plan, program
from hidet_cpu.architectures import find_target, lacking
from hidet_cpu.assembler import Assembly
from hidet_cpu.calls import Sites
from hidet_cpu.interpreter import NativeMachine
from hidet_offload import LibraryCalls

KERNELS, RUNTIME = "kernels.so", "runtime.so"
# The version of abi.h and of the table that program.c reads. Saved code brings its own runtime, and keeps its version.
# A runtime also runs the code of earlier versions. Version 2 added `poll`.
ABI = 2

# Equal kernels are loaded once, until their last user is dropped. A runtime is never unloaded: its threads never end.
_kernels: weakref.WeakValueDictionary[bytes, ctypes.CDLL] = weakref.WeakValueDictionary()
_runtimes: dict[int, ctypes.CDLL] = {}
_lock = fork_safe_lock()
_serial = itertools.count()


def _from_memory(code: bytes) -> ctypes.CDLL:
    """Never from the cache, whose files a user may copy over."""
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
    """`folder` is where it was just built. Nothing is loaded until it is needed."""

    def __init__(self, binary: Binary, folder: Path = Path()) -> None:
        if binary.details["abi"] > ABI:
            raise UnsupportedError("the code was saved by a newer CPU back end; upgrade hidet-core")
        self._binary, self.folder = binary, folder

    def binary(self) -> Binary:
        return self._binary

    def _load(self, name: str) -> ctypes.CDLL:
        try:
            return _from_memory(self._binary.files[name])
        except OSError as error:
            remedy = "build it with a C library no newer than this"
            raise BuildError(f"cannot load compiled code: {error}; {remedy}") from None

    def open(self) -> tuple[ctypes.CDLL, ctypes.CDLL, int]:
        """The kernels; the interpreter with its thread pool, which all graphs share; and the version of that."""
        if missing := lacking(self._binary.requires):
            raise UnsupportedError(f"the code is for {self._binary.arch}, and this machine lacks {missing}")
        with _lock:
            if (abi := max([self._binary.details["abi"], *_runtimes])) not in _runtimes:
                runtime = self._load(RUNTIME)
                runtime.hidet_interpret.restype = c_int64  # its arguments are ctypes already, and `argtypes` cost time
                runtime.hidet_borrow.argtypes, runtime.hidet_borrow.restype = [c_void_p], c_void_p
                runtime.hidet_start(c_int64(usable_cores()))
                _runtimes[abi] = runtime
            if (kernels := _kernels.get(code := self._binary.files[KERNELS])) is None:
                kernels = _kernels[code] = self._load(KERNELS)
                weakref.finalize(kernels, _ctypes.dlclose, kernels._handle).atexit = False  # a daemon may be running
        return kernels, _runtimes[abi], abi

    def interpreter(self, plan: Plan) -> Callable[[int], NativeMachine]:
        """A maker of machines, given the number of buffers."""
        library, runtime, abi = self.open()
        kernels = [library[name] for name in self._binary.details["kernels"]]  # each holds the library
        new_sites = partial(Sites, plan, LibraryCalls(plan, partial(find_target, self._binary.arch)), runtime)
        return partial(NativeMachine, plan, Assembly(plan, can_poll=abi > 1), kernels, new_sites, runtime)

    def launcher(self, plan: Plan) -> Callable[..., tuple[int, int] | None]:
        """Launches alone write to neither table, so a machine can run on its caller's."""
        new_machine, idle = self.interpreter(plan.of_steps(plan.steps)), list[NativeMachine]()

        def launch(
            addresses: "Array[c_void_p]", sizes: "Array[c_int64]", seconds: "Array[c_double] | None"
        ) -> tuple[int, int] | None:
            try:
                machine = idle.pop()
            except IndexError:
                (machine := new_machine(0)).choose(plan.defaults)
            machine.addresses, machine.sizes = addresses, sizes
            failure = machine.run(seconds, lambda machine, call: None)
            idle.append(machine)
            match failure:
                case program.Launch(step), status:
                    return step, status
            return None

        return launch
