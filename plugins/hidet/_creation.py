"""The ways to make a tensor: from another library's array, from a shape, or like another tensor."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from hidet_core import HOST, Device, HidetTypeError, HidetValueError, Tensor, asarray, find_backend, from_numpy, symbol
from hidet_core.ir import Dim, DTypeLike, Number, as_shape, const
from hidet_core.tensor.creation import from_dlpack, from_torch

__all__ = [
    "asarray",
    "empty",
    "empty_like",
    "from_dlpack",
    "from_numpy",
    "from_torch",
    "full",
    "full_like",
    "ones",
    "ones_like",
    "randn",
    "randn_like",
    "symbol",
    "symbol_like",
    "zeros",
    "zeros_like",
]

Sizes: TypeAlias = Sequence[Dim | str]
DeviceLike: TypeAlias = Device | str


def _fixed(shape: Sizes) -> list[int]:
    sizes = as_shape(shape)
    fixed = [size for size in sizes if isinstance(size, int)]
    if len(fixed) < len(sizes):
        raise HidetValueError(f"a concrete tensor cannot have the symbolic shape {list(sizes)}; use symbol or ops.full")
    return fixed


def empty(shape: Sizes, dtype: DTypeLike = "float32", device: DeviceLike = "cpu", layout: None = None) -> Tensor:
    """A tensor with uninitialised values."""
    x = symbol(sizes := _fixed(shape), dtype, device, layout)
    if x.device == HOST or x.device.virtual:
        return from_numpy(np.empty(sizes, x.dtype.numpy)).to(device=x.device)
    storage = find_backend(x.device.kind).memory.allocate(math.prod(sizes) * x.dtype.nbytes, x.device)
    return Tensor(x.shape, x.dtype, x.device, storage)


def full(shape: Sizes, fill_value: Number, dtype: DTypeLike = "float32", device: DeviceLike = "cpu") -> Tensor:
    """A tensor in which every element is `fill_value`."""
    fill = const(fill_value, dtype)
    return from_numpy(np.full(_fixed(shape), fill.value, fill.dtype.numpy)).to(device=device)


def randn(
    shape: Sizes, dtype: DTypeLike = "float32", mean: float = 0.0, stddev: float = 1.0, device: DeviceLike = "cpu"
) -> Tensor:
    """Samples of a normal distribution, from NumPy's global generator: `numpy.random.seed` makes them repeat."""
    if not stddev >= 0:
        raise HidetValueError(f"stddev cannot be {stddev}")
    return asarray(np.random.normal(mean, stddev, _fixed(shape)), dtype=dtype, device=device)


def zeros(shape: Sizes, dtype: DTypeLike = "float32", device: DeviceLike = "cpu") -> Tensor:
    """A tensor filled with 0."""
    return full(shape, 0, dtype, device)


def ones(shape: Sizes, dtype: DTypeLike = "float32", device: DeviceLike = "cpu") -> Tensor:
    """A tensor filled with 1."""
    return full(shape, 1, dtype, device)


def _like(data: Tensor, shape: Sizes | None, dtype: DTypeLike | None, device: DeviceLike | None) -> dict[str, Any]:
    if not isinstance(data, Tensor):
        raise HidetTypeError(f"expected a Tensor to imitate, not {type(data).__name__}")
    given = {"shape": shape, "dtype": dtype, "device": device}
    return {name: getattr(data, name) if value is None else value for name, value in given.items()}


def symbol_like(
    data: Tensor,
    shape: Sizes | None = None,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    layout: None = None,
) -> Tensor:
    """`symbol`, with whatever is not given taken from `data`. The other `_like` functions do the same."""
    return symbol(**_like(data, shape, dtype, device), layout=layout)


def empty_like(
    data: Tensor,
    shape: Sizes | None = None,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    layout: None = None,
) -> Tensor:
    """`empty`, with whatever is not given taken from `data`."""
    return empty(**_like(data, shape, dtype, device), layout=layout)


def full_like(
    data: Tensor,
    fill_value: Number,
    shape: Sizes | None = None,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """`full`, with whatever is not given taken from `data`."""
    return full(fill_value=fill_value, **_like(data, shape, dtype, device))


def zeros_like(
    data: Tensor, shape: Sizes | None = None, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """`zeros`, with whatever is not given taken from `data`."""
    return zeros(**_like(data, shape, dtype, device))


def ones_like(
    data: Tensor, shape: Sizes | None = None, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """`ones`, with whatever is not given taken from `data`."""
    return ones(**_like(data, shape, dtype, device))


def randn_like(
    data: Tensor,
    mean: float = 0.0,
    stddev: float = 1.0,
    shape: Sizes | None = None,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """`randn`, with whatever is not given taken from `data`."""
    return randn(mean=mean, stddev=stddev, **_like(data, shape, dtype, device))
