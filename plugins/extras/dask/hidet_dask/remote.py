"""What runs on a cluster's worker. Each function is sent there with all that it needs."""

import os
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import importlib_metadata
from attrs import evolve, frozen

from hidet_core import Binary, BuildError, Device, KernelCode, Target, UnsupportedError, option, usable_cores
from hidet_tuning.worker import LocalWorker, Result, Trial

# A build that is killed releases nothing. One that was only slow sends its files again.
_ABANDONED_SECONDS = 600.0


@frozen(kw_only=True)
class WorkerInfo:
    """`processor` is None if the worker cannot run the target. Workers with one `device` must not work at once."""

    version: str
    compiler: str | None
    cores: int
    processor: str | None = None
    device: str = ""


def describe(target: Target, device: Device) -> WorkerInfo:
    info = WorkerInfo(version=importlib_metadata.version("hidet-core"), compiler=option.get_cc(), cores=usable_cores())
    with suppress(UnsupportedError):
        worker = LocalWorker(target, device)
        return evolve(info, processor=worker.processor, device=worker.device_id)
    return info


def build(target: Target, device: Device, kernels: Sequence[KernelCode]) -> Binary | str:
    return LocalWorker(target, device).compile(kernels)


class _Session:
    """What a worker keeps for one build: the process that runs its trials, and the files that it has been sent."""

    def __init__(self, target: Target, device: Device) -> None:
        self.worker, self.lock = LocalWorker(target, device), threading.Lock()
        self.folder = tempfile.TemporaryDirectory(prefix="hidet-trials-")
        self.expiry = threading.Timer(0, print)  # never started: `measure` replaces it

    def path(self, file: str) -> str:
        return os.path.join(self.folder.name, Path(file).name)


_sessions: dict[str, _Session] = {}


def measure(target: Target, device: Device, token: str, trial: Trial, files: Mapping[str, bytes]) -> Result | None:
    """`files` are kept for the later trials of the build with this `token`. None means that some are missing."""
    try:
        session = _sessions.get(token) or _sessions.setdefault(token, _Session(target, device))
        session.expiry.cancel()
        for file, data in files.items():
            Path(session.path(file)).write_bytes(data)
    except OSError as error:
        release(token)
        raise BuildError(f"cannot keep a trial's files: {error.strerror}; point TMPDIR at more room") from None
    with session.lock:
        try:
            paths = list(map(session.path, trial.files))
            return session.worker.measure(evolve(trial, files=paths)) if all(map(os.path.exists, paths)) else None
        finally:
            session.expiry = threading.Timer(_ABANDONED_SECONDS, release, [token])
            session.expiry.daemon = True
            session.expiry.start()


def release(token: str) -> None:
    if (session := _sessions.pop(token, None)) is not None:
        with session.lock, session.folder:
            session.expiry.cancel()
            session.worker.close()
