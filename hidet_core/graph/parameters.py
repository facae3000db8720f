"""Weights whose values are not there while a graph is built."""

from typing import Any

from hidet_core.errors import HidetValueError
from hidet_core.ir.dtypes import DTypeLike
from hidet_core.ir.shapes import is_static
from hidet_core.tensor.creation import Sizes, symbol
from hidet_core.tensor.device import HOST, DeviceLike
from hidet_core.tensor.storage import Storage
from hidet_core.tensor.tensor import Tensor


class _Absent(Storage):
    __slots__ = ("name", "was_read")

    def __init__(self, name: str) -> None:
        self.device, self.address, self.nbytes, self.name, self.was_read = HOST, 0, 0, name, False

    def __getattr__(self, attribute: str) -> Any:
        if attribute == "owner":
            self.was_read = True
            raise HidetValueError(f"the parameter {self.name!r} has no values until its built graph is bound")
        raise AttributeError(attribute)


def opaque_constant(like: Tensor, name: str = "") -> Tensor:
    """A weight whose values are not there yet, and which is no literal however small."""
    return Tensor(like.shape, like.dtype, like.device, _Absent(name))


def parameter(name: str, shape: Sizes, dtype: DTypeLike = "float32", device: DeviceLike = "cpu") -> Tensor:
    """A weight that is folded and packed like any other, but whose values come after the build.

    `CompiledGraph.bind` takes them by `name`, as often as they change.
    """
    like = symbol(shape, dtype, device)
    if not isinstance(name, str) or not name or not is_static(like.shape):
        raise HidetValueError(f"a parameter needs a name and a fixed shape, not {name!r} and {list(like.shape)}")
    return opaque_constant(like, name)


def has_values(tensor: Tensor) -> bool:
    """Whether a tensor has data that can be read: it is neither a symbol nor an unbound parameter."""
    return tensor.storage is not None and not isinstance(tensor.storage, _Absent)


def was_read(tensor: Tensor) -> bool:
    """Whether anything has asked for a parameter's values, even if it then caught the error."""
    return isinstance(tensor.storage, _Absent) and tensor.storage.was_read


def parameter_name(tensor: Tensor) -> str | None:
    """The name that `parameter` was given, or None for any other tensor."""
    return tensor.storage.name if isinstance(tensor.storage, _Absent) else None
