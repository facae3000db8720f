"""Refuse a write that another argument would have to show.

AOTAutograd merges the arguments that it sees to overlap while it traces. It misses some, such as rows 0 to 2 and 1 to 3
of the same few columns, and Dynamo has no guard against those that overlap only on a later call.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.fx import Node

from hidet_core import HidetValueError
from hidet_torch.nodes import example

# Whether it is written, the bytes of an element, and the offset, shape and strides in elements.
_Place: TypeAlias = tuple[bool, int, int, tuple[int, ...], tuple[int, ...]]


@lru_cache(maxsize=256)
def _clashes(places: tuple[_Place, ...]) -> bool:
    """NumPy decides that exactly, on arrays whose elements are never read."""
    origin, arrays = np.empty(1, np.uint8), []
    for written, width, offset, shape, strides in places:
        steps = [stride * width for stride in (offset, *strides)]
        arrays.append((written, np.lib.stride_tricks.as_strided(origin, (2, *shape, width), (*steps, 1))[1]))
    return any(np.shares_memory(a, b) for written, a in arrays if written for _, b in arrays if b is not a)


def refusing_overlap(
    run: Callable[..., Any], inputs: Sequence[Node], written: Collection[Node], weights: Collection[Node]
) -> Callable[..., Any]:
    """`run`, which takes the values of `inputs`. The weights are many, and are not looked at."""
    watched = {
        position: node in written
        for position, node in enumerate(inputs)
        if node not in weights and isinstance(value := example(node), torch.Tensor) and value.layout == torch.strided
    }
    if not any(watched.values()) or len(watched) < 2:
        return run

    def checked(*arguments: Any) -> Any:
        sharers = defaultdict(list)
        for position, is_written in watched.items():
            sharers[arguments[position].untyped_storage()].append((is_written, arguments[position]))
        for group in (group for group in sharers.values() if len(group) > 1):
            if _clashes(tuple((flag, x.itemsize, x.storage_offset(), x.shape, x.stride()) for flag, x in group)):
                raise HidetValueError(
                    "the graph writes to an argument that overlaps another, which torch did not see when it traced "
                    f"the graph; clone one of them (their shapes are among {[list(x.shape) for _, x in group]})"
                )
        return run(*arguments)

    return checked
