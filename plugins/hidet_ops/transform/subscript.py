"""`x[key]`, in terms of slices, picks, reshapes and `take`."""

from typing import Any

import numpy as np

from hidet_core import HidetIndexError, HidetTypeError, Tensor, UnsupportedError, asarray, input_like
from hidet_core.ir import Expr
from hidet_ops.transform.rearrange import transpose, unsqueeze
from hidet_ops.transform.slicing import PickOp, strided_slice, take


def _entry(entry: Any, x: Tensor) -> Any:
    if isinstance(entry, list | np.ndarray):
        entry = asarray(entry, dtype=None if np.size(entry) else "int64", device=x.device)
    if isinstance(entry, bool | np.bool_) or (isinstance(entry, Tensor) and entry.dtype.is_boolean()):
        raise UnsupportedError("a boolean index would make the result's shape depend on data; use ops.where")
    if not (entry is None or entry is ... or isinstance(entry, int | np.integer | Expr | slice | Tensor)):
        raise HidetTypeError(f"an index must be an integer, a slice, None, ... or an integer tensor, not {entry!r}")
    return entry


def _is_basic(entry: Any) -> bool:
    return entry is None or entry is ... or isinstance(entry, slice)


def getitem(x: Tensor, key: Any) -> Tensor:
    """Index as NumPy does, with integers, sizes, slices, None, `...` and at most one integer tensor."""
    entries = [_entry(entry, x) for entry in (key if isinstance(key, tuple) else (key,))]
    unnamed = input_like(x, "x").ndim - sum(entry is not None and entry is not ... for entry in entries)
    if unnamed < 0:
        raise HidetIndexError(f"{x.signature()} takes at most {x.ndim} indices, not {x.ndim - unnamed}")
    if sum(entry is ... for entry in entries) > 1:
        raise HidetIndexError("an index can hold only one ellipsis")
    if sum(isinstance(entry, Tensor) for entry in entries) > 1:
        raise UnsupportedError("an index can hold only one tensor; use ops.take or ops.gather_elements")

    axis, taken = 0, range(0)
    for entry in entries:
        if entry is ...:
            axis += unnamed
        elif entry is None:
            x, axis = unsqueeze(x, axis), axis + 1
        elif isinstance(entry, slice):
            if entry != slice(None):
                x = strided_slice(x, [entry.start], [entry.stop], [axis], [entry.step])
            axis += 1
        elif isinstance(entry, Tensor):
            x, taken = take(x, entry, axis), range(axis, axis + entry.ndim)
            axis = taken.stop
        else:
            x = PickOp(x, entry, axis).outputs[0]

    # Where a slice comes between the tensor and an integer, NumPy puts the tensor's axes first.
    advanced = [position for position, entry in enumerate(entries) if not _is_basic(entry)]
    if taken and taken.start and advanced[-1] - advanced[0] >= len(advanced):
        return transpose(x, [*taken, *range(taken.start)])
    return x
