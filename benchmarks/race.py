"""Check that engines agree on a model, then time them in interleaved rounds.

A machine's speed drifts by more than the differences of interest. So each round times every engine briefly, the
order turns round each time, and engines are compared within a round.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from attrs import frozen

from benchmarks.engines import Arrays, Engine, KernelTime
from benchmarks.errors import BenchmarkError
from benchmarks.worker import Worker

TOLERANCE = 1e-4
MIN_ROUNDS = 15


@frozen(kw_only=True)
class Settings:
    """`seconds` is how long each engine is timed in each round."""

    threads: int = 2
    rounds: int = MIN_ROUNDS
    seconds: float = 0.25
    kernels: bool = False


@frozen
class Ratio:
    """The first engine's speed over a peer's, across the rounds. Above 1, the first engine is the faster."""

    median: float
    lower_quartile: float
    upper_quartile: float
    lowest: float
    highest: float

    @staticmethod
    def of(own_ms: Sequence[float], peer_ms: Sequence[float]) -> "Ratio":
        ratios = [peer / own for own, peer in zip(own_ms, peer_ms, strict=True)]
        lower, median, upper = statistics.quantiles(ratios, n=4, method="inclusive")
        return Ratio(median, lower, upper, min(ratios), max(ratios))


@frozen(kw_only=True)
class Timing:
    """One engine on one case. `error` is its distance from the reference; `ratio` is None for the first engine."""

    engine: str
    version: str
    load_seconds: float
    error: float | None
    median_ms: float
    rounds_ms: list[float]
    ratio: Ratio | None
    kernels: list[KernelTime]


@frozen
class Result:
    model: str
    case: str
    timings: list[Timing]


def relative_error(outputs: Arrays, reference: Arrays) -> float:
    """The largest ‖out - ref‖ / ‖ref‖ among the outputs. A difference of name, shape, dtype or NaN is infinite."""
    if outputs.keys() != reference.keys():
        return math.inf
    worst = 0.0
    for name, expected in reference.items():
        if (outputs[name].shape, outputs[name].dtype) != (expected.shape, expected.dtype):
            return math.inf
        out, ref = outputs[name].astype(np.float64), expected.astype(np.float64)
        finite = np.isfinite(ref) & np.isfinite(out)
        if not np.array_equal(out[~finite], ref[~finite], equal_nan=True):
            return math.inf
        # `hypot` neither overflows nor wakes the threads of NumPy's BLAS.
        distance, size = (np.hypot.reduce(x, initial=0.0) for x in (out[finite] - ref[finite], ref[finite]))
        if distance:
            worst = max(worst, float(distance / size) if size else math.inf)
    return worst


def _check(workers: Sequence[Worker], reference: Worker, feeds: Arrays, where: str) -> dict[Worker, float]:
    expected = reference.ask("run", feeds)
    errors = {each: relative_error(each.ask("run", feeds), expected) for each in workers if each is not reference}
    for worker, error in errors.items():
        if error > TOLERANCE:
            raise BenchmarkError(
                f"{worker.engine.name} disagrees with {reference.engine.name} on {where}: "
                f"the relative error is {error:.2g}, and at most {TOLERANCE:g} is allowed"
            )
    return errors


def _interleave(workers: Sequence[Worker], feeds: Arrays, settings: Settings) -> dict[Worker, list[float]]:
    rounds: dict[Worker, list[float]] = {worker: [] for worker in workers}
    for number in range(settings.rounds):
        for worker in reversed(workers) if number % 2 else workers:
            rounds[worker].append(worker.ask("time", feeds, settings.seconds))
    return rounds


def race(
    name: str, model: Path, cases: Mapping[str, Arrays], engines: Sequence[Engine], settings: Settings
) -> list[Result]:
    """A result for each case. The first engine is the subject and the second the reference; each loads once."""
    results = []
    with ExitStack() as stack:
        workers, loads = [], {}
        for engine in engines:
            workers.append(worker := stack.enter_context(Worker(engine)))
            loads[worker] = worker.ask("load", engine, model, settings.threads, worker.scratch)
        subject, reference = workers[:2]
        errors = {case: _check(workers, reference, feeds, f"{name}, {case}") for case, feeds in cases.items()}
        for case, feeds in cases.items():
            rounds = _interleave(workers, feeds, settings)
            timings = [
                Timing(
                    engine=worker.engine.name,
                    version=loads[worker][0],
                    load_seconds=loads[worker][1],
                    error=errors[case].get(worker),
                    median_ms=statistics.median(rounds[worker]),
                    rounds_ms=rounds[worker],
                    ratio=None if worker is subject else Ratio.of(rounds[subject], rounds[worker]),
                    kernels=worker.ask("kernels", feeds) if settings.kernels else [],
                )
                for worker in workers
            ]
            results.append(Result(name, case, timings))
    return results
