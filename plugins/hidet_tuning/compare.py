"""Comparing an array with the expected one: as a whole, or element by element."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Masks are made of numbers like these, beside which no other error would show.
_HUGE = 1e30


def relative_error(found: NDArray[Any], expected: NDArray[Any]) -> float:
    """‖found - expected‖ / ‖expected‖. A difference of shape, dtype, NaN or infinity is infinite."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return math.inf
    if np.array_equal(found, expected):
        return 0.0
    out, ref = found.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(out) & np.isfinite(ref)
    if not np.array_equal(out[~finite], ref[~finite], equal_nan=True):
        return math.inf
    # Large integers may differ and still be equal as floats.
    worst = float(np.finfo(np.float64).eps) if expected.dtype.kind in "iu" else 0.0
    for part in finite & (abs(ref) < _HUGE), finite & (abs(ref) >= _HUGE):
        # `hypot` neither overflows nor wakes the threads of NumPy's BLAS.
        distance, size = (np.hypot.reduce(x, initial=0.0) for x in (out[part] - ref[part], ref[part]))
        if distance:
            worst = max(worst, float(distance / size) if size else math.inf)
    return worst


def mismatch(found: NDArray[Any], expected: NDArray[Any], rtol: float = 0.0, atol: float = 0.0) -> str | None:
    """How `found` differs from `expected` element by element, or None. NaN equals NaN, and only floats get slack."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"found {found.dtype}{list(found.shape)}, expected {expected.dtype}{list(expected.shape)}"
    if expected.dtype.kind in "biu":
        wrong = found.view(f"u{found.itemsize}") != expected.view(f"u{found.itemsize}")  # a boolean of 255 is no True
    else:
        found, expected = found.astype(np.float64), expected.astype(np.float64)
        wrong = ~np.isclose(found, expected, rtol, atol, equal_nan=True)
    if not wrong.any():
        return None
    first = tuple(map(int, np.argwhere(wrong)[0]))
    return (
        f"{wrong.sum()} of {wrong.size} elements differ; that at {list(first)} is {found[first]}, not {expected[first]}"
    )
