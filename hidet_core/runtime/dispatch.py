"""Which of its rivals each step runs, for the sizes at hand."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import TypeAlias

from hidet_core.errors import HidetError
from hidet_core.runtime.plan import Bucket, Choices, Launcher, Library, Plan
from hidet_core.runtime.selection import runs_per_round, select_kernels
from hidet_core.tensor.tensor import Tensor

# Runs the call in hand with these choices and no effect on its inputs. It gives the outputs, and each step's seconds.
Rehearsal: TypeAlias = Callable[[Choices], tuple[list[Tensor], list[float]]]

_ROUNDS, _MOST_ENTRANTS, _LONGEST_RACE_SECONDS = 7, 3, 2.0

# The process runs one race at a time, since two would spoil each other's times.
_racing = threading.Lock()


def _unlock_in_child() -> None:
    global _racing
    _racing = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)


def _bits(tensors: Sequence[Tensor]) -> list[bytes]:
    return [tensor.cpu().numpy().tobytes() for tensor in tensors]


class Dispatch:
    """The plan's table has the buckets that were tuned. Any other is settled on first sight, and kept in `learned`.

    Only rivals that give the default's very bits take part in that, so that no result depends on a race.
    """

    def __init__(self, plan: Plan, library: Library, learned: dict[Bucket, Choices]) -> None:
        self._plan, self._library, self._learned = plan, library, learned
        self._entrants = [
            [number for number, rival in enumerate(step.alternatives, 1) if rival.exact][:_MOST_ENTRANTS]
            for step in plan.steps
        ]
        self._launchers: dict[Choices, Launcher] = {}

    def launcher(self, choices: Choices) -> Launcher:
        if choices not in self._launchers:
            self._launchers[choices] = self._library.launcher(self._plan.choose(choices))
        return self._launchers[choices]

    def choose(self, bucket: Bucket, rehearse: Rehearsal) -> Choices | None:
        """None if it cannot be settled now: another thread is racing, or the call fails. Nobody waits for a race."""
        if (known := self._plan.table.get(bucket) or self._learned.get(bucket)) is not None:
            return known
        if not any(self._entrants):
            return self._plan.defaults
        if not (lock := _racing).acquire(blocking=False):
            return None
        try:
            if bucket not in self._learned:
                self._learned[bucket] = self._race(rehearse)
            return self._learned[bucket]
        except HidetError:  # if the inputs are at fault, the call itself will say so
            return None
        finally:
            lock.release()

    def _race(self, rehearse: Rehearsal) -> Choices:
        default = self._plan.defaults
        expected, seconds = rehearse(default)
        if sum(seconds) * runs_per_round(self._entrants) * (_ROUNDS + 1) > _LONGEST_RACE_SECONDS:
            return default
        winners = select_kernels(self._plan, self._entrants, lambda choices: rehearse(choices)[1], _ROUNDS)
        # The rivals were found to be exact at other sizes than these.
        return winners if winners == default or _bits(rehearse(winners)[0]) == _bits(expected) else default
