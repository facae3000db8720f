"""Naming and comparing results."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hidet_core import Tensor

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


def compare(way: str, outputs: Iterable[Tensor], expected: Mapping[str, Any], tolerance: float | None = None) -> None:
    """Types must be equal, floats close, and all else exact."""
    for output, (name, value) in zip(outputs, expected.items(), strict=True):
        found, label = output.cpu().numpy(), f"{name}, {way}"
        wanted = value.cpu().numpy() if isinstance(value, Tensor) else np.asarray(value)
        types = f"{found.dtype}{list(found.shape)}", f"{wanted.dtype}{list(wanted.shape)}"
        expect(types[0] == types[1], f"{label}: found {types[0]}, expected {types[1]}")
        if output.dtype.is_float():
            slack = TOLERANCES[found.dtype.name] if tolerance is None else tolerance
            np.testing.assert_allclose(found.astype(float), wanted.astype(float), slack, slack, err_msg=label)
        else:
            np.testing.assert_array_equal(found, wanted, err_msg=label)
