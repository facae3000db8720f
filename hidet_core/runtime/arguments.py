"""Python values as the arguments of a call."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hidet_core.errors import HidetTypeError
from hidet_core.tensor.tensor import Tensor


def listed(values: Any, taker: str) -> Sequence[Any]:
    """Refuse one tensor or a dict in the place of a list, which would be taken apart into rows or keys."""
    if type(values) in (list, tuple):
        return values  # type: ignore[no-any-return]
    if isinstance(values, Mapping | Tensor | str) or not isinstance(values, Iterable):
        raise HidetTypeError(f"{taker} takes a list of tensors, not {type(values).__name__}")
    return list(values)
