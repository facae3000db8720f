"""Timing several things against each other."""

from collections.abc import Callable, Sequence
from typing import TypeVar

S = TypeVar("S")
T = TypeVar("T")


def interleaved(measure: Callable[[S], T], subjects: Sequence[S], rounds: int) -> list[list[T]]:
    """For each subject, what `measure(subject)` returned in each round.

    A machine's speed drifts. So every round measures every subject, and odd rounds go in reverse order.
    """
    results: list[list[T]] = [[] for _ in subjects]
    for number in range(rounds):
        for position in range(len(subjects))[:: -1 if number % 2 else 1]:
            results[position].append(measure(subjects[position]))
    return results
