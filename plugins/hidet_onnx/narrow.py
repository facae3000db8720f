"""Floats of 8 bits or fewer, and integers of 4 and 2.

No kernel computes in these. A tensor of one is held as a uint8 code for each element, which is how NumPy holds it
too, and only casts, quantisation and operators that move elements accept it.
"""

from typing import Any

import numpy as np
from attrs import frozen

from hidet_core import Tensor


def _ml_dtypes() -> Any:
    import ml_dtypes  # noqa: PLC0415 - it is slow to load

    return ml_dtypes


@frozen
class NarrowType:
    """`name` is that of its NumPy type in ml_dtypes."""

    name: str
    bits: int

    def __str__(self) -> str:
        return self.name

    @property
    def numpy(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(getattr(_ml_dtypes(), self.name))
        return dtype

    @property
    def facts(self) -> Any:
        """Its `finfo` or `iinfo`."""
        return (_ml_dtypes().finfo if self.is_float() else _ml_dtypes().iinfo)(self.numpy)

    def is_float(self) -> bool:
        return self.name.startswith("float")


@frozen(eq=False)
class Narrow:
    codes: Tensor
    type: NarrowType


NARROW_TYPES = {
    17: NarrowType("float8_e4m3fn", 8),
    18: NarrowType("float8_e4m3fnuz", 8),
    19: NarrowType("float8_e5m2", 8),
    20: NarrowType("float8_e5m2fnuz", 8),
    21: NarrowType("uint4", 4),
    22: NarrowType("int4", 4),
    23: NarrowType("float4_e2m1fn", 4),
    24: NarrowType("float8_e8m0fnu", 8),
    25: NarrowType("uint2", 2),
    26: NarrowType("int2", 2),
    27: NarrowType("float6_e2m3fn", 6),
    28: NarrowType("float6_e3m2fn", 6),
}

# The operators that never look at the elements of their first input (of every input, for Concat).
MOVERS = frozenset(
    {"Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose"}
    | {"GatherElements", "GatherND", "Unsqueeze"}
)
