"""What an executor's worker does for a build: describe itself, compile, and have trials carried out.

These functions are called in the worker, which may be the build's own process. Their arguments are all that they need.
"""

import os
import platform
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

import importlib_metadata
from attrs import evolve, frozen

from hidet_core.build.backend import KernelCode, find_backend
from hidet_core.errors import BuildError
from hidet_core.ir.target import Target
from hidet_core.plugin.cores import usable_cores
from hidet_core.plugin.discovery import DISTRIBUTION
from hidet_core.plugin.option import get_cc
from hidet_core.runtime.binary import Binary
from hidet_core.runtime.encoding import Decoder, Encoder
from hidet_core.runtime.variant import binary_of
from hidet_core.tensor.device import Device
from hidet_tuning.process import local_runner
from hidet_tuning.records import digest, measuring
from hidet_tuning.trial import Result, Trial

# Tells a build that a worker is its own process, or a fork of it, and so sees its files.
PROCESS = os.urandom(16).hex()
# A build that is killed releases nothing. One that was only slow sends its files again.
_ABANDONED_SECONDS = 600.0


@cache
def version() -> str:
    return importlib_metadata.version(DISTRIBUTION)


def _machine() -> str:
    """The containers of one host have their own names, but its boot."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return platform.node()


@frozen(kw_only=True)
class Station:
    """A worker. Those with one `device` would disturb each other's timings. `processor` is None if it cannot run."""

    process: str
    version: str
    compiler: str | None
    cores: int
    processor: str | None = None
    device: str = ""


def describe(target: Target, device: Device) -> Station:
    backend = find_backend(target.backend)
    station = Station(process=PROCESS, version=version(), compiler=get_cc(), cores=usable_cores())
    if not backend.can_run(target):
        return station
    identity = digest([_machine(), target.backend, backend.locate(device)])[:16]
    return evolve(station, processor=backend.processor(target), device=identity)


class Sources:
    """Kernels in a form that can travel: an expression is interned, and a copy of one would equal nothing."""

    def __init__(self, kernels: Sequence[KernelCode]) -> None:
        encoder = Encoder()
        self._kernels: list[Any] = [
            (kernel.code, list(map(encoder.expression, kernel.symbols)), encoder.size(kernel.workspace_bytes))
            for kernel in kernels
        ]
        self._expressions = encoder.expressions

    def kernels(self) -> list[KernelCode]:
        decoder: Any = Decoder(self._expressions)
        return [
            KernelCode(code, tuple(map(decoder.expression, symbols)), decoder.size(nbytes))
            for code, symbols, nbytes in self._kernels
        ]


def build(device: str, sources: Sources, target: Target) -> Binary | str:
    """The compiled code, or the compiler's complaint."""
    backend = find_backend(target.backend)
    with measuring(device, shared=True):  # a compiler would disturb a timing
        try:
            library = backend.compile(sources.kernels(), target, lambda done: None)
        except BuildError as error:
            if isinstance(error.__cause__, OSError):  # the disk's fault
                raise
            return str(error)
    return evolve(binary_of(library), sources={})


class _Bench:
    """What a worker keeps for one build: the process that runs its trials, and the files that it has been sent."""

    def __init__(self) -> None:
        self.lock, self._stack = threading.Lock(), ExitStack()
        self.run = self._stack.enter_context(local_runner())
        self._folder: Path | None = None
        self._timer: threading.Timer | None = None

    def receive(self, trial: Trial, files: Mapping[str, bytes]) -> Trial | None:
        """The trial on our copies of its files, if we have them all."""
        try:
            if (folder := self._folder) is None:
                folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="hidet-trials-")))
                self._folder = folder
            for name, data in files.items():
                (folder / Path(name).name).write_bytes(data)
        except OSError as error:
            raise BuildError(f"cannot keep a trial's files: {error.strerror}; point TMPDIR at more room") from None
        first, *others = paths = [str(folder / Path(name).name) for name in (trial.file, *trial.others)]
        return evolve(trial, file=first, others=others) if all(map(os.path.exists, paths)) else None

    def expire(self, session: str | None) -> None:
        """Start the wait after which `session` is released; or, given None, call that off."""
        if self._timer is not None:
            self._timer.cancel()
        if session is not None:
            self._timer = threading.Timer(_ABANDONED_SECONDS, release, [session])
            self._timer.daemon = True
            self._timer.start()

    def close(self) -> None:
        with self.lock:
            self.expire(None)
            self._stack.close()


_benches: dict[str, _Bench] = {}


def measure(device: str, session: str, trial: Trial, files: Mapping[str, bytes] | None) -> Result | None:
    """`files` is None if the trial's paths hold here. Otherwise it is kept, and None says that some are missing."""
    bench = _benches.get(session) or _benches.setdefault(session, _Bench())
    with bench.lock:
        bench.expire(None)
        try:
            if (ready := trial if files is None else bench.receive(trial, files)) is None:
                return None
            with measuring(device):
                return bench.run(ready)
        finally:
            bench.expire(None if files is None else session)


def release(session: str) -> None:
    if (bench := _benches.pop(session, None)) is not None:
        bench.close()
