"""The parts of a run, and the process in which their cases run."""

import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from functools import cache, partial
from typing import Any

import torch

import hidet
from benchmarks.errors import BenchmarkError
from benchmarks.gpu import kernels, libraries, models, runtime
from benchmarks.gpu.card import Card
from benchmarks.gpu.comparison import Outcome, Settings, torch_device

Case = Callable[[Card, Settings], Outcome]


def _each(function: Callable[[Any, Card, Settings], Outcome], table: Mapping[str, Any]) -> dict[str, Case]:
    return {name: partial(function, row) for name, row in table.items()}


PARTS: dict[str, Mapping[str, Case]] = {
    "checks": {**runtime.CHECKS, **_each(kernels.check_kernel, kernels.MATMULS | kernels.OTHERS)},
    "cudnn": _each(libraries.check_offload, libraries.CUDNN),
    "cublas": _each(libraries.check_offload, libraries.CUBLAS),
    "matmul": _each(kernels.time_kernel, kernels.MATMULS),
    "kernels": _each(kernels.time_kernel, kernels.OTHERS),
    "convnets": _each(models.time_model, models.CONVNETS),
    "encoders": _each(models.time_model, models.ENCODERS),
    "transformers": _each(models.time_model, models.TRANSFORMERS),
}


@cache
def _card(tiny: bool) -> Card:
    return Card(ballast_bytes=1 << (10 if tiny else 30))


def describe(settings: Settings) -> dict[str, str]:
    card = _card(settings.tiny)
    if torch_device() != "cuda" and not settings.tiny:
        raise BenchmarkError(f"torch {torch.__version__} cannot use {card.name}, so only --tiny can run")
    arch = "sm_{}{}".format(*hidet.cuda.compute_capability())
    return {
        "card": card.name,
        "arch": arch,
        "driver": card.driver,
        "hidet": hidet.__version__,
        "torch": str(torch.__version__),
    }


def run_case(part: str, name: str, settings: Settings) -> Outcome:
    try:
        return PARTS[part][name](_card(settings.tiny), settings)
    except Exception as error:  # time on a GPU is scarce, so one failure must not hide the cases after it
        if not isinstance(error, BenchmarkError):
            traceback.print_exc()
        return Outcome(failure=f"{type(error).__name__}: {error}".removeprefix("BenchmarkError: "))


def _keep_standard_output_clear() -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


class Worker:
    """A process that uses the GPU. A kernel's fault spoils its context for good, so a failure ends the process."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self._latest: Future[Any] | None = None

    def call(self, seconds: float, function: Callable[..., Any], *arguments: object) -> Any:
        context = multiprocessing.get_context("spawn")
        self._pool = self._pool or ProcessPoolExecutor(1, context, _keep_standard_output_clear)
        try:
            self._latest = self._pool.submit(function, *arguments)
            return self._latest.result(seconds)
        except TimeoutError:
            raise BenchmarkError(f"no answer in {seconds:g} s") from None
        except BrokenExecutor:
            raise BenchmarkError("the process died") from None

    def run(self, part: str, name: str, settings: Settings, seconds: float) -> Outcome:
        try:
            outcome: Outcome = self.call(seconds, run_case, part, name, settings)
        except BenchmarkError as error:
            outcome = Outcome(failure=str(error))
        if outcome.failure:
            self.end()
        return outcome

    def end(self) -> None:
        if self._latest and not self._latest.done():
            for process in multiprocessing.active_children():
                process.kill()
        if self._pool:
            self._pool.shutdown()
        self._pool = None
