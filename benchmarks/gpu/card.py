"""The first GPU and two clocks for it, straight from the driver, so that no engine holds its own stopwatch."""

import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

from benchmarks.errors import BenchmarkError

_DEFAULT_STREAM = 0


def _call(function: str, *arguments: object) -> Any:
    status, *results = getattr(import_module("cuda.bindings.driver"), function)(*arguments)
    if status:
        raise BenchmarkError(f"{function} failed with {status.name}")
    return results[0] if results else None


class Card:
    def __init__(self, ballast_bytes: int) -> None:
        try:
            _call("cuInit", 0)
        except (ImportError, RuntimeError, BenchmarkError) as error:
            raise BenchmarkError(f"this needs an NVIDIA GPU, its driver and cuda-python: {error}") from None
        device, version = _call("cuDeviceGet", 0), _call("cuDriverGetVersion")
        self.name: str = _call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode()
        self.driver = f"{version // 1000}.{version % 1000 // 10}"
        _call("cuCtxSetCurrent", _call("cuDevicePrimaryCtxRetain", device))
        self._ballast, self._ballast_bytes = _call("cuMemAlloc", ballast_bytes), ballast_bytes
        self._start, self._end = _call("cuEventCreate", 0), _call("cuEventCreate", 0)

    def device_ms(self, run: Callable[[], object]) -> float:
        """The GPU's time for what `run` queues on the default stream.

        A large fill goes first. It empties the cache, and keeps the GPU busy while Python queues the work.
        """
        _call("cuMemsetD8Async", self._ballast, 0, self._ballast_bytes, _DEFAULT_STREAM)
        _call("cuEventRecord", self._start, _DEFAULT_STREAM)
        run()
        _call("cuEventRecord", self._end, _DEFAULT_STREAM)
        _call("cuEventSynchronize", self._end)
        return float(_call("cuEventElapsedTime", self._start, self._end))

    def wall_ms(self, run: Callable[[], object]) -> float:
        """What a caller waits for a result, Python and launches included."""
        _call("cuCtxSynchronize")
        start = time.perf_counter()
        run()
        _call("cuCtxSynchronize")
        return (time.perf_counter() - start) * 1e3
