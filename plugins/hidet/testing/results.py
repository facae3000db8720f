"""Naming and comparing results."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hidet_core import Tensor
from hidet_tuning import mismatch

# Relative to an element's magnitude, or to 1 if that is larger: a few roundings in each type.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def named(results: Any, name: str = "result") -> dict[str, Any]:
    """The leaves of nested lists and dicts, by their paths."""
    if isinstance(results, list | tuple):
        results = dict(enumerate(results))
    if not isinstance(results, dict):
        return {name: results}
    return {path: leaf for key, part in results.items() for path, leaf in named(part, f"{name}[{key!r}]").items()}


def expect(condition: object, complaint: str) -> None:
    """Unlike `assert`, it holds under `python -O`."""
    if not condition:
        raise AssertionError(complaint)


def magnitudes(results: Iterable[Mapping[str, Tensor]]) -> dict[str, float]:
    """The largest finite magnitude under each name. A comparison with no numbers in it would prove nothing."""
    largest: dict[str, float] = {}
    for name, tensor in (pair for each in results for pair in each.items()):
        values = np.abs(tensor.cpu().numpy().astype(float))
        if not np.isnan(values).all():
            largest[name] = max(largest.get(name, 0.0), values[np.isfinite(values)].max(initial=0.0))
    expect(largest, "the reference's results are empty or all NaN, so nothing is checked; give other inputs or sizes")
    return largest


def compare(
    way: str,
    outputs: Iterable[Tensor],
    expected: Mapping[str, Any],
    tolerance: float | None = None,
    largest: Mapping[str, float] | None = None,
) -> None:
    """Types must be equal, floats close, and all else exact. A result whose `largest` is under 1 is held to that."""
    for output, (name, value) in zip(outputs, expected.items(), strict=True):
        found = output.cpu().numpy()
        wanted = value.cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
        slack = TOLERANCES.get(found.dtype.name, 0.0) if tolerance is None else tolerance
        difference = mismatch(found, wanted, slack, slack * min(1.0, (largest or {}).get(name) or 1.0))
        expect(difference is None, f"{name}, {way}: {difference}")
