"""Choosing among the steps' alternative kernels by timing the whole plan, where caches are as cold as in real use.

              step 0    step 1    step 2
    run 0     default   default   default       Run j tries the j-th candidate of every step at once,
    run 1     first     default   first         and the runs are interleaved.
    run 2     second    default   default

A candidate must beat its step's default, and then all the winners together must beat the default plan.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hidet_core import HidetError, Tensor, fork_safe_lock
from hidet_core.runtime import Plan
from hidet_tuning.timing import interleaved

Choices: TypeAlias = tuple[int, ...]

_STEP_MARGIN, _PLAN_MARGIN = 0.03, 0.01
# The limits of a benchmark that a call waits for.
_ONLINE_ROUNDS, _ONLINE_CANDIDATES, _ONLINE_SECONDS = 7, 3, 2.0
_benchmarking = fork_safe_lock()  # two at once would spoil each other's times


def _beats(seconds: NDArray[Any], default: NDArray[Any], margin: float) -> bool:
    """Whether it is `margin` faster in the median round, and wins more rounds than chance would 24 times in 25."""
    enough = len(default) / 2 + 0.9 * math.sqrt(len(default))
    return bool(np.median(seconds - (1 - margin) * default) < 0 and np.sum(seconds < default) >= enough)


def runs_per_round(candidates: Sequence[Sequence[int]]) -> int:
    """How often `select_kernels` runs the plan in each round, at most."""
    return 1 + max(map(len, candidates)) + 2


def select_kernels(
    plan: Plan, candidates: Sequence[Sequence[int]], timer: Callable[[Choices], Sequence[float]], rounds: int
) -> Choices:
    """For each step, 0 for its default or one of its `candidates`, which number its alternatives from 1.

    `timer(choices)` runs the plan and returns each step's seconds. No candidate can win in fewer than 4 `rounds`.
    """

    def timed(runs: Sequence[Choices]) -> NDArray[Any]:
        return np.array(interleaved(timer, runs, rounds + 1))[:, 1:]  # by run, round and step; round 0 warms up

    default = plan.defaults
    runs = [tuple(own[j] if j < len(own) else 0 for own in candidates) for j in range(max(map(len, candidates)))]
    seconds = timed([default, *runs])

    # Steps that share a kernel are judged together, which evens out noise.
    groups: defaultdict[tuple[int, tuple[int, ...]], list[int]] = defaultdict(list)
    for position, (step, own) in enumerate(zip(plan.steps, candidates, strict=True)):
        groups[step.kernel, tuple(own)].append(position)
    chosen: dict[int, int] = {}
    for (_, numbers), positions in groups.items():
        usual, *others = seconds[: len(numbers) + 1, :, positions].sum(axis=2)
        gains = {
            number: float(np.median(usual - times))
            for number, times in zip(numbers, others, strict=True)
            if _beats(times, usual, _STEP_MARGIN)
        }
        chosen |= dict.fromkeys(positions, max(gains, key=gains.__getitem__, default=0))

    winners = tuple(chosen[position] for position in range(len(default)))
    if winners == default:
        return default
    usual, tuned = timed([default, winners]).sum(axis=2)
    return winners if _beats(tuned, usual, _PLAN_MARGIN) else default


def select_online(plan: Plan, dry_run: Callable[[Choices], tuple[list[Tensor], list[float]]]) -> Choices | None:
    """Choose on the first call at new sizes. None if another thread is benchmarking, or the call fails.

    Only alternatives whose output is bit-identical to the default's take part, so no result depends on a timing.
    """
    exact = [[n for n, each in enumerate(step.alternatives, 1) if each.exact] for step in plan.steps]
    if not any(candidates := [own[:_ONLINE_CANDIDATES] for own in exact]):
        return plan.defaults
    if not _benchmarking.acquire(blocking=False):
        return None
    try:
        expected, seconds = dry_run(plan.defaults)
        if sum(seconds) * runs_per_round(candidates) * (_ONLINE_ROUNDS + 1) > _ONLINE_SECONDS:
            return plan.defaults
        winners = select_kernels(plan, candidates, lambda choices: dry_run(choices)[1], _ONLINE_ROUNDS)
        # They were found to be exact at other sizes than these.
        pairs = zip(dry_run(winners)[0] if any(winners) else expected, expected, strict=True)
        return (
            winners if all(a.cpu().numpy().tobytes() == b.cpu().numpy().tobytes() for a, b in pairs) else plan.defaults
        )
    except HidetError:  # if the inputs are at fault, the call itself will say so
        return None
    finally:
        _benchmarking.release()
