"""What many converters share: checks on ranks, lists and named modes, and small tensors made from sizes."""

from collections.abc import Collection

import hidet_ops as ops
from hidet_core import HidetValueError, Tensor, UnsupportedError
from hidet_core.ir import Dim, float32, float64, promote
from hidet_onnx.node import OnnxNode


def ranked(x: Tensor, least: int) -> Tensor:
    if x.ndim < least:
        raise HidetValueError(f"expected a tensor of rank {least} or more, not {x.signature()}")
    return x


def choice(node: OnnxNode, name: str, choices: Collection[str], default: str | None = None) -> str:
    """A string attribute. `default` is its meaning in the opsets that lack it."""
    value: str = node.attribute(name) if default is None else node.attribute(name, default)
    if not isinstance(value, str) or value not in choices:
        raise UnsupportedError(f"{name}={value!r} is not supported; expected one of: {', '.join(choices)}")
    return value


def listed_attribute(node: OnnxNode, name: str, length: int, least: int) -> list[int]:
    """A list with a value for each axis. `least` is also the default."""
    values: list[int] = node.attribute(name, None) or [least] * length
    if len(values) != length or any(value < least for value in values):
        raise HidetValueError(f"{name} must be {length} numbers of {least} or more, not {values}")
    return values


def counting(size: Dim, node: OnnxNode) -> Tensor:
    """0, 1, 2 and so on, below `size`."""
    return ops.arange(size, dtype="int64", device=node.device)


def size_tensor(size: Dim, node: OnnxNode) -> Tensor:
    return ops.from_values([size], [], "int64", node.device)


def along(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of a tensor of rank `ndim`."""
    return vector.reshape([vector.size, *[1] * (ndim - axis - 1)])


def widened(x: Tensor) -> Tensor:
    """`x` in a type in which its squares and exponentials can be summed."""
    return x.astype(promote(x.dtype, float32) if x.dtype.is_float() else float64)


def per_channel(vector: Tensor, x: Tensor) -> Tensor:
    """A vector with one value for each channel of `x`, shaped to broadcast against it."""
    if vector.ndim != 1:
        raise HidetValueError(f"expected one value for each channel of {x.signature()}, not {vector.signature()}")
    return vector.astype(x.dtype).reshape([ranked(x, 2).shape[1], *[1] * (x.ndim - 2)])
