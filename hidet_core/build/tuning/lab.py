"""Where the search gets its results: from the records if it can, and otherwise by measuring."""

import itertools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Any

from attrs import asdict, evolve

from hidet_core.build.backend import Backend, KernelCode
from hidet_core.build.target import Target
from hidet_core.build.tuning.data import random_parameters
from hidet_core.build.tuning.records import Record, measuring, read_record, write_record
from hidet_core.build.tuning.trial import Result, Runner, Trial, write_trial_file
from hidet_core.build.tuning.worker import local_runner
from hidet_core.plugin.option import get_cc, get_num_threads
from hidet_core.runtime.plan import Library, Plan
from hidet_core.runtime.signature import specs_of
from hidet_core.runtime.variant import Variant
from hidet_core.tensor.device import Device
from hidet_core.tensor.tensor import Tensor


class Lab:
    """`spent` counts each result at what it cost when it was measured, be that now or long ago.

    Time limits go by that count. So a second build stops where the first did, and has nothing to measure.
    """

    def __init__(self, backend: Backend, target: Target, device: Device, run: Runner, folder: Path) -> None:
        self.backend, self.target, self.device, self.threads = backend, target, device, get_num_threads()
        self.spent = 0.0
        self._run, self._since = run, monotonic()
        self._files = (folder / f"{number}.trial" for number in itertools.count())
        self._machine = {
            "target": asdict(target),
            "processor": backend.processor(target),
            "compiler": get_cc(),
            "threads": self.threads,
        }

    def compile(self, kernels: Sequence[KernelCode]) -> Library:
        return self.backend.compile(kernels, self.target, lambda done: None)

    def stage(self, plan: Plan, kernels: Sequence[KernelCode], weights: Sequence[Tensor] = ()) -> str:
        """Compile a file for trials. None of its code is loaded here."""
        specs = specs_of(weights, "weight")
        return self.file_of(Variant(self.target.arch, plan, self.compile(kernels), None, specs, tuple(weights), None))

    def with_weights(self, variant: Variant) -> Variant:
        """One that awaits parameters is given random ones."""
        if variant.preparation is None:
            return variant
        return variant.bound(random_parameters(variant.preparation.parameters), self.device, self.threads)

    def file_of(self, variant: Variant) -> str:
        write_trial_file(path := next(self._files), evolve(variant, preparation=None), self.device)
        return str(path)

    def result(self, subject: Mapping[str, Any], about: str, prepare: Callable[[], Trial | Result]) -> Result:
        """`subject` holds all that decides the result but the machine. `prepare` is called only if it is not known."""
        key = {**subject, **self._machine}
        if (record := read_record(key)) is None:
            trial = prepare()
            with measuring():
                if (record := read_record(key)) is None:  # or another process has got there first
                    result = self._run(trial) if isinstance(trial, Trial) else trial
                    write_record(key, about, record := Record(result, monotonic() - self._since))
        self.spent += record.cost
        self._since = monotonic()
        return record.result


@contextmanager
def open_lab(backend: Backend, target: Target, device: Device) -> Iterator[Lab]:
    with tempfile.TemporaryDirectory(prefix="hidet-trials-") as folder, local_runner() as run:
        yield Lab(backend, target, device, run, Path(folder))
