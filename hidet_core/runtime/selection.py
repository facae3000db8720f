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

import numpy as np

from hidet_core.ir.semantics import Array
from hidet_core.runtime.plan import Choices, Plan
from hidet_core.runtime.timing import interleaved

_STEP_MARGIN, _PLAN_MARGIN = 0.03, 0.01


def _beats(seconds: Array, default: Array, margin: float) -> bool:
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

    def timed(runs: Sequence[Choices]) -> Array:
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
