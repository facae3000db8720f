"""Making tensors: from sizes, from other tensors, and from other libraries' arrays."""

import math
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from hidet_core.errors import HidetError, HidetTypeError, HidetValueError, UnsupportedError
from hidet_core.ir.dtypes import DTypeLike, bfloat16, data_type, float32
from hidet_core.ir.expr import Dim, Number, const
from hidet_core.ir.semantics import Array, convert
from hidet_core.ir.shapes import as_shape
from hidet_core.tensor.device import HOST, DeviceLike, as_device
from hidet_core.tensor.dlpack import consume, device_of
from hidet_core.tensor.storage import Storage, memory_of, storage_place
from hidet_core.tensor.tensor import Tensor

Sizes: TypeAlias = Sequence[Dim | str]


def from_numpy(nparray: Array) -> Tensor:
    """A tensor on the array's memory, or on a copy if that is strided, misaligned or byte-swapped."""
    if not isinstance(nparray, np.ndarray):
        raise HidetTypeError(f"from_numpy needs a NumPy array, not {type(nparray).__name__}; use asarray")
    dtype = data_type(nparray.dtype)
    flags = nparray.flags
    if not (flags.c_contiguous and flags.aligned and nparray.dtype.isnative and type(nparray) is np.ndarray):
        nparray = np.require(nparray, dtype.numpy, ["C", "A", "E"])
    return Tensor(nparray.shape, dtype, HOST, Storage.of(nparray))


def from_dlpack(dltensor: Any) -> Tensor:
    """A tensor on the memory of any object with `__dlpack__`."""
    if isinstance(dltensor, Tensor):
        return dltensor
    if not hasattr(dltensor, "__dlpack__"):
        raise HidetTypeError(f"from_dlpack needs an object with __dlpack__, not {type(dltensor).__name__}")
    is_torch = any(base.__module__ == "torch" for base in type(dltensor).__mro__)
    return from_torch(dltensor) if is_torch else _imported(dltensor)


def _imported(dltensor: Any) -> Tensor:
    try:
        if (device := device_of(dltensor)) != HOST:
            shape, dtype, storage = consume(dltensor, device)
            return Tensor(shape, dtype, device, storage)
        return from_numpy(np.from_dlpack(dltensor))
    except HidetError:
        raise
    except (BufferError, RuntimeError, ValueError) as error:
        raise UnsupportedError(f"cannot import this {type(dltensor).__name__} through DLPack: {error}") from None


def from_torch(torch_tensor: Any) -> Tensor:
    """A tensor on a torch tensor's memory, or on a copy if that is strided."""
    torch = sys.modules.get("torch")  # whoever holds a torch tensor has imported it
    if torch is None or not isinstance(torch_tensor, torch.Tensor):
        raise HidetTypeError(f"from_torch needs a torch tensor, not {type(torch_tensor).__name__}")
    plain = torch_tensor.detach().resolve_neg()
    if not (plain.is_cpu or plain.is_meta):
        with torch.get_device_module(plain.device).device(plain.device):  # torch exports only from its current device
            return _imported(plain.contiguous())
    if plain.dtype == torch.bfloat16:  # NumPy's DLPack import has no such type
        return from_numpy(_imported(plain.view(torch.int16)).numpy().view(bfloat16.numpy))
    return _imported(plain)


def asarray(obj: Any, /, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> Tensor:
    """A tensor from an array, a number or nested lists. Python floats become float32; an array keeps its dtype."""
    if isinstance(obj, Tensor):
        return obj.to(dtype, device)
    if hasattr(obj, "__dlpack__") and not isinstance(obj, np.ndarray):
        return from_dlpack(obj).to(dtype, device)
    try:
        array = np.asarray(obj)
    except ValueError as error:
        raise HidetValueError(f"cannot make a tensor of this {type(obj).__name__}: {error}") from None
    given = data_type(array.dtype)
    if dtype is None and given.is_float() and not isinstance(obj, np.ndarray | np.generic):
        dtype = float32
    return from_numpy(array if dtype is None else convert(array, data_type(dtype).numpy)).to(device=device)


def _check_layout(layout: object) -> None:
    if layout is not None:
        raise UnsupportedError(f"tensors are row-major, so layout must be None, not {layout!r}")


def _fixed(shape: Sizes) -> list[int]:
    sizes = as_shape(shape)
    fixed = [size for size in sizes if isinstance(size, int)]
    if len(fixed) < len(sizes):
        raise HidetValueError(f"a concrete tensor cannot have the symbolic shape {list(sizes)}; use symbol or ops.full")
    return fixed


def symbol(shape: Sizes, dtype: DTypeLike = "float32", device: DeviceLike = "cpu", layout: None = None) -> Tensor:
    """A graph input. A size may be a number, a name, or an expression of other sizes."""
    _check_layout(layout)
    return Tensor(as_shape(shape), data_type(dtype), as_device(device))


def empty(shape: Sizes, dtype: DTypeLike = "float32", device: DeviceLike = "cpu", layout: None = None) -> Tensor:
    """A tensor with uninitialised values."""
    _check_layout(layout)
    sizes, kind, place = _fixed(shape), data_type(dtype), as_device(device)
    if storage_place(place) == HOST:
        return from_numpy(np.empty(sizes, kind.numpy)).to(device=place)
    return Tensor(tuple(sizes), kind, place, memory_of(place).allocate(math.prod(sizes) * kind.nbytes, place))


def full(shape: Sizes, fill_value: Number, dtype: DTypeLike = "float32", device: DeviceLike = "cpu") -> Tensor:
    """A tensor in which every element is `fill_value`."""
    fill = const(fill_value, dtype)
    return from_numpy(np.full(_fixed(shape), fill.value, fill.dtype.numpy)).to(device=device)


def zeros(shape: Sizes, dtype: DTypeLike = "float32", device: DeviceLike = "cpu") -> Tensor:
    return full(shape, 0, dtype, device)


def ones(shape: Sizes, dtype: DTypeLike = "float32", device: DeviceLike = "cpu") -> Tensor:
    return full(shape, 1, dtype, device)


def randn(
    shape: Sizes, dtype: DTypeLike = "float32", mean: float = 0.0, stddev: float = 1.0, device: DeviceLike = "cpu"
) -> Tensor:
    """Samples of a normal distribution, from NumPy's global generator: `numpy.random.seed` makes them repeat."""
    if not stddev >= 0:
        raise HidetValueError(f"stddev cannot be {stddev}")
    return asarray(np.random.normal(mean, stddev, _fixed(shape)), dtype=dtype, device=device)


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
    return empty(**_like(data, shape, dtype, device), layout=layout)


def full_like(
    data: Tensor,
    fill_value: Number,
    shape: Sizes | None = None,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    return full(fill_value=fill_value, **_like(data, shape, dtype, device))


def zeros_like(
    data: Tensor, shape: Sizes | None = None, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    return zeros(**_like(data, shape, dtype, device))


def ones_like(
    data: Tensor, shape: Sizes | None = None, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    return ones(**_like(data, shape, dtype, device))


def randn_like(
    data: Tensor,
    mean: float = 0.0,
    stddev: float = 1.0,
    shape: Sizes | None = None,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    return randn(mean=mean, stddev=stddev, **_like(data, shape, dtype, device))
