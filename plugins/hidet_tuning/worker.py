"""This machine as a worker. It is the executor "local", and what another executor runs on each of its machines."""

import platform
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from attrs import evolve

from hidet_core import Binary, BuildError, Device, HidetValueError, KernelCode, Target, UnsupportedError, find_backend
from hidet_core.runtime import binary_of
from hidet_tuning.executors import WorkerPool
from hidet_tuning.process import TrialProcess
from hidet_tuning.records import device_lock, digest
from hidet_tuning.trial import Result, Trial

__all__ = ["LocalWorker", "Result", "Trial"]


def _machine() -> str:
    """The containers of one host have names of their own, but share its boot ID."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return boot.read_text() if boot.exists() else platform.node()


class LocalWorker(WorkerPool):
    """A pool of one: this machine. Workers with equal `device_id` would disturb each other's timings."""

    def __init__(self, target: Target, device: Device) -> None:
        self._backend, self._target, self._process = find_backend(target.backend), target, TrialProcess()
        if not self._backend.can_run(target):
            raise UnsupportedError(
                f"tuning runs the kernels, and this machine cannot run {target.arch}; "
                "tune on one that can, or use space 0"
            )
        self.processor = self._backend.processor(target)
        self.device_id = digest([_machine(), target.backend, self._backend.locate(device)])[:16]

    def compile(self, kernels: Sequence[KernelCode]) -> Binary | str:
        """The compiled kernels, or the compiler's error message."""
        with device_lock(self.device_id, shared=True):  # a compiler would disturb a timing
            try:
                library = self._backend.compile(kernels, self._target, lambda done: None)
            except BuildError as error:
                if isinstance(error.__cause__, OSError):  # the disk's fault, not the code's
                    raise
                return str(error)
        return evolve(binary_of(library), sources={})

    def measure(self, trial: Trial) -> Result:
        """Run a trial, whose files are on this machine, in a child process."""
        with device_lock(self.device_id):
            return self._process.run(trial)

    def close(self) -> None:
        """End the child process."""
        self._process.stop()


def connect(scheduler: str | None, target: Target, device: Device, processor: str | None) -> closing[LocalWorker]:
    if scheduler is not None:
        raise HidetValueError(f"the executor 'local' has no use for the scheduler {scheduler}; name one that has")
    return closing(LocalWorker(target, device))
