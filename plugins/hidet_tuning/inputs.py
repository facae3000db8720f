"""Seeded random values on which kernels are tried."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from hidet_core import (
    THREADS,
    DataType,
    HidetIndexError,
    HidetMemoryError,
    HidetValueError,
    Tensor,
    TensorSpec,
    from_numpy,
)
from hidet_core.ir import Dim, Symbol, size_evaluator
from hidet_tuning.trial import Ranges, Sizes

# What a plan raises when random inputs do not suit it.
BAD_INPUTS = (HidetIndexError, HidetValueError, HidetMemoryError)

# Half-open ranges. The first find the most errors; the later ones suit indices, divisors, roots and logarithms.
_INTEGERS = [(-100, 100), (0, 100), (1, 16), (0, 4), (0, 2), (1, 2), (0, 1)]
_FLOATS = [(-1.0, 1.0), (0.25, 1.0), (0.001, 0.01)]


def evaluator(sizes: Sizes, threads: int = 1) -> Callable[[Dim], int]:
    return size_evaluator({Symbol(name): size for name, size in sizes.items()} | {THREADS: threads})


def shape_at(spec: TensorSpec, sizes: Sizes) -> tuple[int, ...]:
    return tuple(map(evaluator(sizes), spec.shape))


def bytes_at(specs: Sequence[TensorSpec], sizes: Sizes) -> int:
    return sum(spec.dtype.nbytes * math.prod(shape_at(spec, sizes)) for spec in specs)


def input_ranges(specs: Sequence[TensorSpec], constants: Iterable[int] = ()) -> list[Ranges]:
    """Those to try in turn, until a plan accepts the inputs. Each of `constants` is tried for all the integers too."""
    floats = _FLOATS if any(spec.dtype.is_float() for spec in specs) else _FLOATS[:1]
    integers = _INTEGERS + [(n, n + 1) for n in constants]
    has_integers = any(spec.dtype.is_integer() for spec in specs)
    return [[*a, *b] for a in floats for b in dict.fromkeys(integers if has_integers else integers[:1])]


def _uniform(random: np.random.Generator, shape: tuple[int, ...], dtype: DataType, low: float, high: float) -> Tensor:
    values: Any
    if dtype.is_boolean():
        values = random.integers(0, 2, shape)
    elif dtype.is_integer():
        values = random.integers(max(int(low), min(int(dtype.lowest), int(high) - 1)), int(high), shape)
    else:
        values = low + (high - low) * random.random(shape, np.float64 if dtype.nbytes > 4 else np.float32)
    return from_numpy(np.asarray(values).astype(dtype.numpy, copy=False))


def random_inputs(specs: Sequence[TensorSpec], sizes: Sizes, ranges: Ranges) -> list[Tensor]:
    random = np.random.default_rng(0)
    return [
        _uniform(random, shape_at(spec, sizes), spec.dtype, *(ranges[:2] if spec.dtype.is_float() else ranges[2:]))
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
