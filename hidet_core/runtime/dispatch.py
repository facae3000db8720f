"""Which of its alternative kernels each step runs, for the sizes at hand."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeAlias

from hidet_core.errors import HidetError
from hidet_core.runtime.plan import Bucket, Choices, Plan
from hidet_core.runtime.selection import runs_per_round, select_kernels
from hidet_core.tensor.tensor import Tensor

# Runs the call in hand with these choices and no effect on its inputs. It gives the outputs, and each step's seconds.
DryRun: TypeAlias = Callable[[Choices], tuple[list[Tensor], list[float]]]

_ROUNDS, _MOST_CANDIDATES, _LONGEST_BENCHMARK_SECONDS = 7, 3, 2.0

# The process runs one benchmark at a time, since two would spoil each other's times.
_benchmarking = threading.Lock()


def _unlock_in_child() -> None:
    global _benchmarking
    _benchmarking = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)


def _bits(tensors: Sequence[Tensor]) -> list[bytes]:
    return [tensor.cpu().numpy().tobytes() for tensor in tensors]


class Dispatch:
    """The plan's table has the buckets that were tuned. Any other is benchmarked on first sight, and kept in `learned`.

    Only alternatives whose output is bit-identical to the default's take part, so no result depends on a timing.
    A plan with host calls has effects, so it may not be dry-run, and keeps to its table.
    """

    def __init__(self, plan: Plan, learned: dict[Bucket, Choices], may_dry_run: bool) -> None:
        self._plan, self._learned = plan, learned
        self._candidates = [
            [number for number, each in enumerate(step.alternatives, 1) if each.exact][:_MOST_CANDIDATES]
            for step in plan.steps
            if may_dry_run
        ]

    def choose(self, bucket: Bucket, dry_run: DryRun) -> Choices | None:
        """None if it cannot be settled now: another thread is benchmarking, or the call fails. Nobody waits."""
        if (known := self._plan.table.get(bucket) or self._learned.get(bucket)) is not None:
            return known
        if not any(self._candidates):
            return self._plan.defaults
        if not (lock := _benchmarking).acquire(blocking=False):
            return None
        try:
            if bucket not in self._learned:
                self._learned[bucket] = self._benchmark(dry_run)
            return self._learned[bucket]
        except HidetError:  # if the inputs are at fault, the call itself will say so
            return None
        finally:
            lock.release()

    def _benchmark(self, dry_run: DryRun) -> Choices:
        default = self._plan.defaults
        expected, seconds = dry_run(default)
        if sum(seconds) * runs_per_round(self._candidates) * (_ROUNDS + 1) > _LONGEST_BENCHMARK_SECONDS:
            return default
        winners = select_kernels(self._plan, self._candidates, lambda choices: dry_run(choices)[1], _ROUNDS)
        # The alternatives were found to be exact at other sizes than these.
        return winners if winners == default or _bits(dry_run(winners)[0]) == _bits(expected) else default
