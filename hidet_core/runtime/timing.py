"""Timing: of one call, as every `profile` and `latency` does it, and of several things against each other."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from hidet_core.errors import HidetValueError
from hidet_core.tensor.device import Device
from hidet_core.tensor.storage import memory_of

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


def check_counts(warmup: int, number: int, repeat: int) -> None:
    for name, count, least in ("warmup", warmup, 0), ("number", number, 1), ("repeat", repeat, 1):
        if type(count) is not int or count < least:
            raise HidetValueError(f"{name} must be a whole number of at least {least}, not {count!r}")


def measure(call: Callable[[], object], device: Device, warmup: int, number: int, repeat: int) -> list[float]:
    """After `warmup` calls, `repeat` means over `number` calls each, in milliseconds."""
    check_counts(warmup, number, repeat)
    memory = memory_of(device)
    scratch = memory.allocate(1, device)

    def run(times: int) -> float:
        start = time.perf_counter()
        for _ in range(times):
            call()
        memory.download(scratch)  # on any device, a download waits for the work that came before it
        return time.perf_counter() - start

    run(warmup)
    return [1e3 * run(number) / number for _ in range(repeat)]
