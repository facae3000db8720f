"""Python values as the arguments of a call."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hidet_core.errors import HidetTypeError, HidetValueError
from hidet_core.tensor.creation import from_dlpack
from hidet_core.tensor.device import HOST
from hidet_core.tensor.dlpack import NeedsCopy
from hidet_core.tensor.tensor import Tensor


def listed(values: Any, taker: str) -> Sequence[Any]:
    """Refuse one tensor or a dict in the place of a list, which would be taken apart into rows or keys."""
    if type(values) in (list, tuple):
        return values  # type: ignore[no-any-return]
    if isinstance(values, Mapping | Tensor | str) or not isinstance(values, Iterable):
        raise HidetTypeError(f"{taker} takes a list of tensors, not {type(values).__name__}")
    return list(values)


def shared(value: Any, role: str) -> Tensor:
    """An argument that the call writes to, on the caller's own memory. `role` is as "the input 'x' is donated"."""
    if not hasattr(value, "__dlpack__"):
        raise HidetValueError(f"{role}, so it must be an array, not {type(value).__name__}")
    try:
        tensor = from_dlpack(value)
    except NeedsCopy:  # the results would go to the copy
        raise HidetValueError(f"{role}, so it must be contiguous and aligned") from None
    if tensor.device == HOST and tensor.storage is not None and tensor.size and not tensor.numpy().flags.writeable:
        raise HidetValueError(f"{role}, but its memory is read-only")
    return tensor
