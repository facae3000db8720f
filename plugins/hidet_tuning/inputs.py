"""Seeded random values on which kernels are tried, and the comparison of their results."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from hidet_core.ir import mismatch
from hidet_core.ir.dtypes import DataType
from hidet_core.ir.semantics import Array
from hidet_core.runtime.signature import TensorSpec
from hidet_core.tensor.creation import from_numpy
from hidet_core.tensor.tensor import Tensor
from hidet_tuning.samples import Sizes, shape_at

# Half-open ranges, the most telling first. The later ones suit indices, divisors, roots and logarithms.
_INTEGERS = ((-100, 100), (0, 100), (1, 16), (0, 4), (0, 2), (1, 2), (0, 1))
_FLOATS = ((-1.0, 1.0), (0.25, 1.0), (0.001, 0.01))

# Room for a sum in another order, and for one step of a 16-bit result.
_TOLERANCES = {"float64": 1e-10, "float32": 2e-4, "float16": 4e-3, "bfloat16": 2e-2}


def _uniform(random: np.random.Generator, shape: tuple[int, ...], dtype: DataType, low: float, high: float) -> Tensor:
    values: Array
    if dtype.is_boolean():
        values = random.integers(0, 2, shape)
    elif dtype.is_integer():
        values = random.integers(max(int(low), int(dtype.lowest)), int(high), shape)
    else:
        values = low + (high - low) * random.random(shape, np.float64 if dtype.nbytes > 4 else np.float32)
    return from_numpy(np.asarray(values, dtype.numpy))


def random_inputs(specs: Sequence[TensorSpec], sizes: Sizes) -> Iterator[list[Tensor]]:
    """Sets of inputs to try in turn, until the default kernel accepts one."""
    dtypes = [spec.dtype for spec in specs]
    for floats in _FLOATS[: None if any(dtype.is_float() for dtype in dtypes) else 1]:
        for integers in _INTEGERS[: None if any(dtype.is_integer() for dtype in dtypes) else 1]:
            random = np.random.default_rng(0)
            yield [
                _uniform(random, shape_at(spec, sizes), spec.dtype, *(floats if spec.dtype.is_float() else integers))
                for spec in specs
            ]


def random_parameters(specs: Sequence[TensorSpec]) -> dict[str, Tensor]:
    """Weights like a fresh model's, under which values neither overflow nor die away. Wide integers may be indices."""
    random, values = np.random.default_rng(0), {}
    for spec in specs:
        shape = shape_at(spec, {})
        if not spec.dtype.is_float():
            limits = (0.0, 100.0 if spec.dtype.nbytes == 1 else 1.0)
        elif len(shape) < 2:
            limits = 0.5, 1.0
        else:
            bound = math.sqrt(3 / max(1, math.prod(shape[1:])))
            limits = -bound, bound
        values[spec.name] = _uniform(random, shape, spec.dtype, *limits)
    return values


def finite_share(arrays: Sequence[Array]) -> float:
    total = sum(array.size for array in arrays)
    return sum(int(np.isfinite(array).sum()) for array in arrays) / total if total else 1.0


def tolerance(specs: Sequence[TensorSpec]) -> float:
    """That of the narrowest float among a kernel's tensors."""
    return max((_TOLERANCES.get(spec.dtype.name, 0.0) for spec in specs), default=0.0)


def difference(found: Array, expected: Array, tolerance: float) -> str | None:
    """How `found` departs from `expected`, if it does. Floats are held to the size of a typical element."""
    magnitudes = np.abs(expected[np.isfinite(expected)].astype(np.float64))
    return mismatch(found, expected, tolerance, tolerance * magnitudes.mean() if magnitudes.size else 0)
