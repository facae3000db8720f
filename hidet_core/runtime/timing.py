"""The one way in which every `profile` and `latency` measures."""

import time
from collections.abc import Callable

from hidet_core.errors import HidetValueError
from hidet_core.tensor.device import Device
from hidet_core.tensor.storage import memory_of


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
