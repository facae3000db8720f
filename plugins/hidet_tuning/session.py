"""Where a search gets its results: from the records if it can, and otherwise by measuring."""

import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import copy_context
from multiprocessing.pool import ThreadPool
from pathlib import Path
from time import monotonic
from typing import Any, TypeAlias

from attrs import asdict, define, evolve, field

from hidet_core import Backend, Binary, Device, KernelCode, Target, TensorSpec, option
from hidet_core.runtime import Encoder, Plan, Variant, program
from hidet_tuning.executors import WorkerPool
from hidet_tuning.inputs import random_parameters
from hidet_tuning.records import Record, digest, read_record, record_lock, write_record
from hidet_tuning.trial import Result, Trial, write_trial_file

# Everything that decides a result, apart from the machine.
Subject: TypeAlias = Mapping[str, Any]
# Gives the trial to run, or a result that needs none. It may compile, so it is called only if there is no record.
Prepare: TypeAlias = Callable[[], Trial | Result]


def plan_digest(plan: Plan, *more: object) -> str:
    encoder = Encoder()
    record = encoder.plan(plan)
    for step in record["steps"]:
        if not step["in_place"]:  # the keys of version 1 records leave it out
            del step["in_place"]
    return digest([record, encoder.expressions, *more])


@define(eq=False)
class Session:
    """The tuning of one target, within `budget` seconds. Its trials' files go in `folder`.

    `spent` counts each result at what it cost when it was measured, now or in an earlier build. Time limits go by that
    count, so a second build stops where the first did, and has nothing to measure. A result costs the time since the
    one before it, from whichever device, so that costs add up to the time on the clock.
    """

    backend: Backend
    target: Target
    device: Device
    pool: WorkerPool
    folder: Path
    budget: float
    threads: int = field(factory=option.get_num_threads)
    spent: float = field(default=0.0, init=False)
    _since: float = field(factory=lambda: monotonic(), init=False)
    _clock: threading.Lock = field(factory=threading.Lock, init=False)
    _unrecorded: dict[str, Record] = field(factory=dict, init=False)

    def compile(self, plan: Plan, kernels: Sequence[KernelCode], weights_of: Variant | None = None) -> str | Result:
        """A file for trials, or the fault if the kernels do not compile. None of its code is loaded here."""
        if not isinstance(binary := self.pool.compile(kernels), Binary):
            return Result(fault=f"it does not compile: {binary}")
        specs: tuple[TensorSpec, ...] = weights_of.weight_specs if weights_of else ()
        weights = self._bound(weights_of).weights if weights_of else ()
        return self.save(Variant(self.target.arch, plan, binary, None, specs, weights, None))

    def _bound(self, variant: Variant) -> Variant:
        """One that awaits parameters is given random ones."""
        parameters = variant.preparation.parameters if variant.preparation else ()
        return variant.bound(random_parameters(parameters), self.device, self.threads)

    def save(self, variant: Variant) -> str:
        """A file for trials. Host calls are left out, since they may have effects, or wait for other processes."""
        code = variant.plan.program.transform(lambda each: [] if isinstance(each, program.HostCall) else [each])
        variant = evolve(self._bound(variant), plan=evolve(variant.plan, program=code), preparation=None)
        write_trial_file(path := self.folder / f"{uuid.uuid4().hex}.trial", variant, self.device)
        return str(path)

    def _key(self, subject: Subject) -> dict[str, Any]:
        machine = {"target": asdict(self.target), "processor": self.pool.processor, "compiler": option.get_cc()}
        return {**subject, **machine, "threads": self.threads}

    def _lap(self) -> float:
        with self._clock:
            before, self._since = self._since, monotonic()
            return self._since - before

    def known(self, subject: Subject) -> Record | None:
        return read_record(key := self._key(subject)) or self._unrecorded.get(digest(key))

    def record(self, subject: Subject, about: str, prepare: Prepare) -> Record:
        """Look a result up, or measure it. Nothing is counted as spent, and any thread may call this."""
        if (record := self.known(subject)) is not None:
            return record
        key = self._key(subject)
        try:
            trial = prepare()
            with record_lock(key):
                if (record := read_record(key)) is None:  # or another process has got there first
                    result = self.pool.measure(trial) if isinstance(trial, Trial) else trial
                    write_record(key, about, record := Record(result, self._lap()))
        except ConnectionError as error:  # that may be no fault of the candidate's, so a later build tries it again
            record = self._unrecorded[digest(key)] = Record(Result(fault=str(error)), self._lap())
        return record

    def result(self, subject: Subject, about: str, prepare: Prepare) -> Result:
        """`record`, counted as spent."""
        record = self.record(subject, about, prepare)
        self.spent += record.cost
        self._lap()
        return record.result

    def speculate(self, jobs: Sequence[Iterator[object]], deadline: float) -> None:
        """Run these generators in parallel, until they finish or `spent` would reach `deadline`."""
        end, stop, context = self._since + deadline - self.spent, threading.Event(), copy_context()

        def exhaust(job: Iterator[object]) -> None:
            for _ in job:
                if stop.is_set() or monotonic() >= end:
                    return

        with ThreadPool(len(jobs)) as threads:  # they are daemons, so one that is stuck on a worker holds nobody up
            try:
                list(threads.imap_unordered(lambda job: context.copy().run(exhaust, job), jobs))
            finally:
                stop.set()
