"""A worker pool over any way of calling a function in another process. Nothing here is particular to Dask.

It uses the workers that have the target's hardware, gives each device one job at a time, sends the files of trials,
and tries a job again if its worker is lost.
"""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import TypeVar

from hidet_core import HOST, Binary, BuildError, Device, HidetError, KernelCode, Target, blame, option
from hidet_dask import remote
from hidet_dask.remote import WorkerInfo
from hidet_tuning import WorkerPool
from hidet_tuning.worker import Result, Trial

__all__ = ["RemotePool", "Workers"]

T = TypeVar("T")

_ANSWER_SECONDS, _RELEASE_SECONDS = 60.0, 5.0
_RESTART_SECONDS = 30.0  # how long the last worker has to come back
_REFRESH_SECONDS = 2.0  # between two looks for workers that have joined


class Workers(ABC):
    """Python processes that have hidet-dask, and need share no files with this one. Several threads call at once."""

    @abstractmethod
    def names(self) -> Sequence[str]:
        """Those that there are now."""

    @abstractmethod
    def call(self, name: str, function: Callable[[], T]) -> T:
        """What `function`, which can be pickled, returns or raises in that worker. `ConnectionError` if it is lost."""


class RemotePool(WorkerPool):
    """Those of `workers` whose processor is `processor`, or the commonest model if that is None."""

    def __init__(self, workers: Workers, target: Target, device: Device, processor: str | None) -> None:
        self._workers, self._target, self._device, self.processor = workers, target, device, processor or ""
        self._executor, self._token = f"the executor {option.get_executor()!r}", os.urandom(16).hex()
        self._here = remote.describe(target, device)
        self._usable: dict[str, WorkerInfo] = {}
        self._refused: dict[str, str] = {}
        self._busy, self._used = set[str](), set[str]()
        self._freed, self._refreshing, self._last = threading.Condition(), threading.Lock(), threading.local()
        self._refreshed_at, self._is_closed = 0.0, False
        self._refresh()
        if not self._usable:
            raise BuildError(self._why_none())

    def _objection(self, info: WorkerInfo) -> str | None:
        if info.version != self._here.version:
            return f"it has hidet-core {info.version}, and this is {self._here.version}"
        if info.processor is None:
            return f"it cannot run {self._target.arch}"
        if info.compiler != self._here.compiler:
            return f"its setting cc is {info.compiler!r}, and this build's is {self._here.compiler!r}"
        if self._device == HOST and info.cores < (threads := option.get_num_threads()):
            return f"the build is for {threads} threads (num_threads), and its usable cores are {info.cores}"
        return None

    def _ask(self, names: Sequence[str], function: Callable[[], T], seconds: float) -> Mapping[str, "AsyncResult[T]"]:
        """Call it in all of them at once. The threads are daemons, since one may be stuck on a silent worker."""
        with ThreadPool(len(names) or 1) as threads:
            answers = {x: threads.apply_async(copy_context().run, (self._workers.call, x, function)) for x in names}
            deadline = time.monotonic() + seconds
            for answer in answers.values():
                answer.wait(max(0.0, deadline - time.monotonic()))
        return answers

    def _refresh(self) -> None:
        """Forget the workers that have left, and examine the new ones."""
        with blame(self._executor):
            names = self._workers.names()
        usable = {name: info for name, info in self._usable.items() if name in names}
        self._refused = {name: reason for name, reason in self._refused.items() if name in names}
        new = [name for name in names if name not in usable and name not in self._refused]
        describe = partial(remote.describe, self._target, self._device)
        for name, answer in self._ask(new, describe, _ANSWER_SECONDS).items():
            try:
                if not answer.ready():
                    self._refused[name] = f"it has not answered in {_ANSWER_SECONDS:g} s"
                elif objection := self._objection(answer.get()):
                    self._refused[name] = objection
                else:
                    usable[name] = answer.get()
            except Exception as error:
                if not isinstance(error, ConnectionError):  # if one comes back, it may have the same name
                    self._refused[name] = f"it raised {type(error).__name__}: {error}"
        if not self.processor and usable:
            models = Counter({info.device: info.processor or "" for info in usable.values()}.values())
            self.processor = min(models, key=lambda model: (-models[model], model))
        for name in [name for name, info in usable.items() if info.processor != self.processor]:
            self._refused[name] = (
                f"its processor is {usable.pop(name).processor}, and not {self.processor}; "
                "to tune for other hardware than this machine's, name the arch"
            )
        self._usable, self._refreshed_at = usable, time.monotonic()
        self.width = len({info.device for info in usable.values()})

    def _why_none(self) -> str:
        reasons = [f"{name}: {reason}" for name, reason in self._refused.items()]
        more = [f"and {len(reasons) - 3} more"] * (len(reasons) > 3)
        why = f" that can tune for {self._target.arch} ({'; '.join(reasons[:3] + more)})" if reasons else ""
        return f"{self._executor} has no worker{why}"

    def _wait_for_a_worker(self) -> None:
        with self._refreshing:
            if time.monotonic() - self._refreshed_at > _REFRESH_SECONDS:
                self._refresh()
            deadline = time.monotonic() + _RESTART_SECONDS
            while not self._usable:
                if time.monotonic() > deadline or self._is_closed:
                    self._is_closed = True
                    raise BuildError(f"{self._why_none()}: the last was lost. What has been measured is kept")
                time.sleep(0.2)
                self._refresh()

    @contextmanager
    def _lease(self) -> Iterator[tuple[str, str]]:
        """A worker and its device. A thread keeps to its last worker if it can, since that has its file loaded."""
        while True:
            self._wait_for_a_worker()
            with self._freed:
                if free := {name: info.device for name, info in self._usable.items() if info.device not in self._busy}:
                    last = getattr(self._last, "name", "")
                    name = self._last.name = last if last in free else next(iter(free))
                    self._busy.add(free[name])
                    break
                self._freed.wait(_REFRESH_SECONDS)
        try:
            yield name, free[name]
        finally:
            with self._freed:
                self._busy.remove(free[name])
                self._freed.notify()

    def _run(self, job: Callable[[str], T]) -> T:
        """A job whose worker is lost gets one more, as the cause may lie outside it."""
        lost: list[str] = []
        while len(lost) < 2:
            with self._lease() as (name, device), blame(self._executor):
                try:
                    return job(name)
                except ConnectionError:
                    lost.append(name)
                    with self._refreshing:  # others may have gone with it, so those that are idle must answer again
                        working = self._busy - {device}
                        self._usable = {n: info for n, info in self._usable.items() if info.device in working}
                        self._refresh()
                except HidetError as error:
                    raise BuildError(f"on the worker {name}: {error}") from error
        raise ConnectionError(f"the workers {' and '.join(lost)} were lost over it")

    def compile(self, kernels: Sequence[KernelCode]) -> Binary | str:
        """Compile on a free worker."""
        build = partial(remote.build, self._target, self._device, kernels)
        return self._run(lambda name: self._workers.call(name, build))

    def measure(self, trial: Trial) -> Result:
        """Measure on a free worker, which is sent the trial's files if it lacks them."""
        measure = partial(remote.measure, self._target, self._device, self._token, trial)

        def job(name: str) -> Result:
            self._used.add(name)
            if (result := self._workers.call(name, partial(measure, {}))) is None:
                result = self._workers.call(name, partial(measure, {x: Path(x).read_bytes() for x in trial.files}))
            assert result is not None
            return result

        return self._run(job)

    def close(self) -> None:
        """Have the workers drop this build's files and processes. One that misses this does so by itself, later."""
        self._is_closed = True
        names = [name for name in self._usable if name in self._used]
        self._ask(names, partial(remote.release, self._token), _RELEASE_SECONDS)
