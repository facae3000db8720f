"""Those of an executor's workers that have the target's hardware. Each device does one thing at a time."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager
from contextvars import copy_context
from functools import partial
from pathlib import Path
from typing import TypeVar

from hidet_core.build.backend import KernelCode
from hidet_core.errors import BuildError, HidetError, blame
from hidet_core.ir.target import Target
from hidet_core.plugin.option import get_cc, get_executor, get_num_threads, get_scheduler
from hidet_core.runtime.binary import Binary
from hidet_core.tensor.device import HOST, Device
from hidet_tuning import worker as station
from hidet_tuning.executors import Workers, find_executor
from hidet_tuning.trial import Result, Trial
from hidet_tuning.worker import Station

T = TypeVar("T")

_ANSWER_SECONDS, _RELEASE_SECONDS = 60.0, 5.0
_RESTART_SECONDS = 30.0  # how long the last worker has to come back
_NEWS_SECONDS = 2.0  # between two looks for workers that have joined


class DoesNotCompile(BuildError):
    """The compiler has refused the code."""


class WorkersLost(BuildError):
    """Two workers in turn have been lost over one job."""


def in_thread(function: Callable[[], T]) -> Future[T]:
    """It has this thread's options, and nothing waits for it unless asked to: it may be stuck on a silent worker."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=[run], daemon=True).start()
    return future


class Fleet:
    """`processor` is the model that all measuring is done on: `wanted`, or if that is None the commonest."""

    processor: str

    def __init__(self, workers: Workers, target: Target, device: Device, wanted: str | None) -> None:
        self._workers, self._target, self._device, self._wanted = workers, target, device, wanted
        self._name, self._session = get_executor(), os.urandom(16).hex()
        self._stations: dict[str, Station] = {}
        self._refused: dict[str, str] = {}
        self._busy: set[str] = set()
        self._used: set[str] = set()
        self._turn, self._looking, self._last = threading.Condition(), threading.Lock(), threading.local()
        self._looked_at, self._is_closed = 0.0, False
        self._look()
        if not self._stations:
            raise self._nobody()

    @property
    def width(self) -> int:
        """The number of devices."""
        return len({each.device for each in self._stations.values()})

    def _objection(self, found: Station) -> str | None:
        if found.version != station.version():
            return f"it has hidet-core {found.version}, and this is {station.version()}"
        if found.processor is None:
            return f"it cannot run {self._target.arch}"
        if found.compiler != get_cc():
            return f"its setting cc is {found.compiler!r}, and this build's is {get_cc()!r}"
        if self._device == HOST and found.process != station.PROCESS and found.cores < get_num_threads():
            return f"the build is for {get_num_threads()} threads (num_threads), and its usable cores are {found.cores}"
        return None

    def _ask(self, names: Sequence[str], function: Callable[[], T], seconds: float) -> Mapping[str, Future[T]]:
        answers = {name: in_thread(partial(self._workers.call, name, function)) for name in names}
        wait(answers.values(), seconds)
        return answers

    def _look(self) -> None:
        """Forget the workers that have left, and examine the new ones."""
        with blame(f"the executor {self._name!r}"):
            names = self._workers.names()
        stations = {name: found for name, found in self._stations.items() if name in names}
        self._refused = {name: reason for name, reason in self._refused.items() if name in names}
        new = [name for name in names if name not in stations and name not in self._refused]
        describe = partial(station.describe, self._target, self._device)
        for name, answer in self._ask(new, describe, _ANSWER_SECONDS).items():
            if not answer.done():
                self._refused[name] = f"it has not answered in {_ANSWER_SECONDS:g} s"
            elif (error := answer.exception()) is not None:
                if not isinstance(error, ConnectionError):  # if one comes back, it may have the same name
                    self._refused[name] = f"it raised {type(error).__name__}: {error}"
            elif objection := self._objection(answer.result()):
                self._refused[name] = objection
            else:
                stations[name] = answer.result()
        if self._wanted is None and stations:
            models = Counter({found.device: found.processor for found in stations.values()}.values())
            self._wanted = min(models, key=lambda model: (-models[model], model))
        for name in [name for name, found in stations.items() if found.processor != self._wanted]:
            self._refused[name] = (
                f"its processor is {stations.pop(name).processor}, and not {self._wanted}; "
                "to tune for other hardware than this machine's, name the arch"
            )
        self.processor, self._stations, self._looked_at = self._wanted or "", stations, time.monotonic()

    def _nobody(self) -> BuildError:
        reasons = [f"{name}: {reason}" for name, reason in self._refused.items()]
        more = [f"and {len(reasons) - 3} more"] * (len(reasons) > 3)
        why = f" that can tune for {self._target.arch} ({'; '.join(reasons[:3] + more)})" if reasons else ""
        return BuildError(f"the executor {self._name!r} has no worker{why}")

    def _keep_up(self) -> None:
        with self._looking:
            if time.monotonic() - self._looked_at > _NEWS_SECONDS:
                self._look()
            deadline = time.monotonic() + _RESTART_SECONDS
            while not self._stations:
                if time.monotonic() > deadline or self._is_closed:
                    self._is_closed = True
                    raise BuildError(f"{self._nobody()}: the last was lost. What has been measured is kept")
                time.sleep(0.2)
                self._look()

    @contextmanager
    def _lease(self) -> Iterator[tuple[str, Station]]:
        """A thread keeps to its last worker if it can, which has its file loaded."""
        while True:
            self._keep_up()
            with self._turn:
                if free := {name: found for name, found in self._stations.items() if found.device not in self._busy}:
                    last = getattr(self._last, "name", "")
                    name = self._last.name = last if last in free else next(iter(free))
                    self._busy.add(free[name].device)
                    break
                self._turn.wait(_NEWS_SECONDS)
        try:
            yield name, free[name]
        finally:
            with self._turn:
                self._busy.remove(free[name].device)
                self._turn.notify()

    def _do(self, job: Callable[[str, Station], T]) -> T:
        """A job whose worker is lost gets one more, as the cause may lie outside it."""
        lost: list[str] = []
        while len(lost) < 2:
            with self._lease() as (name, found), blame(f"the executor {self._name!r}"):
                try:
                    return job(name, found)
                except ConnectionError:
                    lost.append(name)
                    with self._looking:  # others may have gone with it, so those that are idle must answer again
                        working = self._busy - {found.device}
                        self._stations = {n: each for n, each in self._stations.items() if each.device in working}
                        self._look()
                except HidetError as error:
                    if found.process == station.PROCESS:
                        raise
                    raise BuildError(f"on the worker {name}: {error}") from error
        raise WorkersLost(f"the workers {' and '.join(lost)} were lost over it")

    def compile(self, kernels: Sequence[KernelCode]) -> Binary:
        sources = station.Sources(kernels)

        def job(name: str, found: Station) -> Binary | str:
            return self._workers.call(name, partial(station.build, found.device, sources, self._target))

        if isinstance(binary := self._do(job), str):
            raise DoesNotCompile(binary)
        return binary

    def measure(self, trial: Trial) -> Result:
        def job(name: str, found: Station) -> Result:
            self._used.add(name)
            measure = partial(station.measure, found.device, self._session, trial)
            result = self._workers.call(name, partial(measure, None if found.process == station.PROCESS else {}))
            if result is None:
                files = {file: Path(file).read_bytes() for file in (trial.file, *trial.others)}
                result = self._workers.call(name, partial(measure, files))
            assert result is not None
            return result

        return self._do(job)

    def close(self) -> None:
        """A worker that misses this tidies up by itself, later."""
        self._is_closed = True
        names = [name for name in self._stations if name in self._used]
        self._ask(names, partial(station.release, self._session), _RELEASE_SECONDS)


@contextmanager
def open_fleet(target: Target, device: Device, wanted: str | None) -> Iterator[Fleet]:
    executor = find_executor(get_executor())
    with ExitStack() as stack:
        with blame(f"the executor {executor.name!r}"):
            workers = stack.enter_context(executor.connect(get_scheduler()))
        yield stack.enter_context(closing(Fleet(workers, target, device, wanted)))
