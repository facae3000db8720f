"""What can be tuned in a layer. Each back end reads its own knobs."""

from collections.abc import Mapping
from typing import Any

from attrs import asdict, frozen

from hidet_core import HidetValueError

# What `autotune` tries, by the kind of device. A `block_rows` of 0 leaves the choice to the schedule.
CANDIDATES: dict[str, dict[str, tuple[float, ...]]] = {
    "cpu": {"block_rows": (0, 128, 256, 512, 1024, 2048)},
    "cuda": {"gather_tile": (4, 1, 16), "scatter_tile": (4, 1, 16), "padding_threshold": (0.25, 0.0, 1.0, 4.0, 64.0)},
}
_RANGES = {"block_rows": (0, 1 << 16), "gather_tile": (1, 32), "scatter_tile": (1, 32), "padding_threshold": (0, 1e9)}


@frozen
class Knobs:
    block_rows: int = 0
    gather_tile: int = 4
    scatter_tile: int = 4
    padding_threshold: float = 0.25

    @staticmethod
    def read(record: Any, where: str) -> "Knobs":
        if not isinstance(record, Mapping) or set(record) != set(_RANGES):
            raise HidetValueError(f"the knobs of {where} must be {', '.join(_RANGES)}, not {record!r}")
        for name, default in asdict(Knobs()).items():
            value, (low, high) = record[name], _RANGES[name]
            if type(value) not in (int, type(default)) or not low <= value <= high:
                kind = type(default).__name__
                raise HidetValueError(
                    f"{name} of {where} must be of type {kind}, from {low} to {high:g}, not {value!r}"
                )
        return Knobs(**record)
