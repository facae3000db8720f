"""How far one array is from another."""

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


def tolerance_for(array: NDArray[Any]) -> float:
    """The error that rounding may explain."""
    return 0.0 if array.dtype.kind in "biu" else {"float16": 1e-2, "bfloat16": 5e-2}.get(array.dtype.name, 1e-4)
