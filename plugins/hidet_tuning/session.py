"""Where the search gets its results: from the records if it can, and otherwise by measuring."""

import itertools
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from attrs import asdict, evolve

from hidet_core.build.backend import Backend, KernelCode
from hidet_core.ir.target import Target
from hidet_core.plugin.option import get_cc, get_num_threads
from hidet_core.runtime.plan import Plan
from hidet_core.runtime.signature import specs_of
from hidet_core.runtime.variant import Variant
from hidet_core.tensor.device import Device
from hidet_core.tensor.tensor import Tensor
from hidet_tuning.inputs import random_parameters
from hidet_tuning.pool import Fleet, WorkersLost, in_thread, open_fleet
from hidet_tuning.records import Record, claiming, digest, read_record, write_record
from hidet_tuning.settings import Search
from hidet_tuning.trial import Result, Trial, write_trial_file


class Lab:
    """`spent` counts each result at what it cost when it was measured, be that now or long ago.

    Time limits go by that count. So a second build stops where the first did, and has nothing to measure. A result
    costs the time since the one before it, from whichever device: so costs add up to the time on the clock.
    """

    def __init__(self, backend: Backend, target: Target, device: Device, fleet: Fleet, folder: Path) -> None:
        self.backend, self.target, self.device, self.threads = backend, target, device, get_num_threads()
        self.fleet, self.spent = fleet, 0.0
        self._since, self._clock = monotonic(), threading.Lock()
        self._folder, self._numbers = folder, itertools.count()
        self._unrecorded: dict[str, Record] = {}
        self._machine = {
            "target": asdict(target),
            "processor": fleet.processor,
            "compiler": get_cc(),
            "threads": self.threads,
        }

    def stage(self, plan: Plan, kernels: Sequence[KernelCode], weights: Sequence[Tensor] = ()) -> str:
        """Compile a file for trials. None of its code is loaded here."""
        specs, binary = specs_of(weights, "weight"), self.fleet.compile(kernels)
        return self.file_of(Variant(self.target.arch, plan, binary, None, specs, tuple(weights), None))

    def with_weights(self, variant: Variant) -> Variant:
        """One that awaits parameters is given random ones."""
        if variant.preparation is None:
            return variant
        return variant.bound(random_parameters(variant.preparation.parameters), self.device, self.threads)

    def file_of(self, variant: Variant) -> str:
        path = self._folder / f"{next(self._numbers)}.trial"
        write_trial_file(path, evolve(variant, preparation=None), self.device)
        return str(path)

    def known(self, subject: Mapping[str, Any]) -> Record | None:
        """`subject` holds all that decides a result but the machine."""
        key = {**subject, **self._machine}
        return read_record(key) or self._unrecorded.get(digest(key))

    def _lap(self) -> float:
        with self._clock:
            before, self._since = self._since, monotonic()
            return self._since - before

    def record(self, subject: Mapping[str, Any], about: str, prepare: Callable[[], Trial | Result]) -> Record:
        """`prepare` is called only if it is not known. Nothing is counted as spent, and any thread may call this."""
        key = {**subject, **self._machine}
        if (record := self.known(subject)) is not None:
            return record
        try:
            trial = prepare()
            with claiming(key):
                if (record := read_record(key)) is None:  # or another process has got there first
                    result = self.fleet.measure(trial) if isinstance(trial, Trial) else trial
                    write_record(key, about, record := Record(result, self._lap()))
        except WorkersLost as error:  # that may be no fault of the candidate's, so a later build tries it again
            record = self._unrecorded[digest(key)] = Record(Result(fault=str(error)), self._lap())
        return record

    def result(self, subject: Mapping[str, Any], about: str, prepare: Callable[[], Trial | Result]) -> Result:
        """The search's next step: `record`, counted as spent."""
        record = self.record(subject, about, prepare)
        self.spent += record.cost
        self._lap()
        return record.result

    def run_ahead(self, scouts: Sequence[Iterator[object]], deadline: float) -> None:
        """Take each of `scouts` to its end, all at once, or as far as there is time before `deadline` is spent."""
        end, stop = self._since + deadline - self.spent, threading.Event()

        def follow(scout: Iterator[object]) -> None:
            for _ in scout:
                if stop.is_set() or monotonic() >= end:
                    return

        try:
            for outcome in wait([in_thread(partial(follow, x)) for x in scouts], return_when=FIRST_EXCEPTION).done:
                outcome.result()
        finally:
            stop.set()


@contextmanager
def open_lab(backend: Backend, target: Target, device: Device, search: Search) -> Iterator[Lab]:
    with (
        tempfile.TemporaryDirectory(prefix="hidet-trials-", ignore_cleanup_errors=True) as folder,
        open_fleet(target, device, search.processors[target]) as fleet,
    ):
        yield Lab(backend, target, device, fleet, Path(folder))
