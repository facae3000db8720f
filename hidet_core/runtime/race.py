"""Choosing among rivals in place: by running the whole plan, where caches are as cold as they will be in use.

    heat 0    default   default   default   ...       Every step tries its j-th entrant in the same run, and the
    heat 1    first     default   first               heats take turns, so that a change in the machine's speed
    heat 2    second    default   default             falls on all alike.

An entrant must beat its default, and then the winners together must beat the default plan.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from hidet_core.ir.semantics import Array
from hidet_core.runtime.plan import Choices, Plan

# Runs the plan with these choices, and gives the seconds of each step.
Timer: TypeAlias = Callable[[Choices], Sequence[float]]

_STEP_MARGIN, _PLAN_MARGIN = 0.03, 0.01


def interleaved(timer: Timer, heats: Sequence[Choices], rounds: int) -> Array:
    """Seconds by heat, round and step. Each round starts with another heat, and a first one is thrown away."""
    seconds = np.empty((len(heats), rounds + 1, len(heats[0])))
    for turn in range(rounds + 1):
        for place in range(len(heats)):
            heat = (turn + place) % len(heats)
            seconds[heat, turn] = timer(heats[heat])
    return seconds[:, 1:]


def _beats(rival: Array, default: Array, margin: float) -> bool:
    """Clearly: by `margin` in the median round. Repeatably: in as many rounds as chance gives one time in 25."""
    enough = len(default) / 2 + 0.9 * math.sqrt(len(default))
    return bool(np.median(rival - (1 - margin) * default) < 0 and np.sum(rival < default) >= enough)


def runs_per_round(entrants: Sequence[Sequence[int]]) -> int:
    """The default, a heat for each entrant, and then both whole plans."""
    return 1 + max(map(len, entrants)) + 2


def race(plan: Plan, entrants: Sequence[Sequence[int]], timer: Timer, rounds: int) -> Choices:
    """One choice for each step: 0, or one of its `entrants`. It takes at least 4 `rounds` for any to win."""
    default = plan.defaults
    depth = max(map(len, entrants))
    heats = [tuple(own[j] if j < len(own) else 0 for own in entrants) for j in range(depth)]
    seconds = interleaved(timer, [default, *heats], rounds)

    # Steps that share a kernel are judged together, which evens out noise.
    teams: defaultdict[tuple[int, tuple[int, ...]], list[int]] = defaultdict(list)
    for position, (step, own) in enumerate(zip(plan.steps, entrants, strict=True)):
        teams[step.kernel, tuple(own)].append(position)
    chosen: dict[int, int] = {}
    for (_, numbers), team in teams.items():
        usual, *others = seconds[: len(numbers) + 1, :, team].sum(axis=2)
        scores = {
            number: float(np.median(times - usual))
            for number, times in zip(numbers, others, strict=True)
            if _beats(times, usual, _STEP_MARGIN)
        }
        chosen |= dict.fromkeys(team, min(scores, key=scores.__getitem__, default=0))

    winners = tuple(chosen[position] for position in range(len(default)))
    if winners == default:
        return default
    usual, tuned = interleaved(timer, [default, winners], rounds).sum(axis=2)
    return winners if _beats(tuned, usual, _PLAN_MARGIN) else default
