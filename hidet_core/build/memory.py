"""The memory planner: tensors whose lifetimes do not overlap share one slot of the workspace.

Sizes may be symbolic, so offsets cannot be packed ahead of time. A slot is as large as its largest tenant, and the
slots are laid end to end once the input shapes are known.
"""

import heapq
from collections.abc import Sequence

from attrs import frozen

from hidet_core.ir.evaluate import size_evaluator
from hidet_core.ir.expr import Dim
from hidet_core.ir.traverse import symbols_in

# What a symbol is taken to be when sizes are compared. A poor guess wastes memory, and is never wrong.
_TYPICAL_SIZE = 64


@frozen
class Lifetime:
    """`nbytes` that are needed from step `first` through step `last`."""

    nbytes: Dim
    first: int
    last: int


def assign_slots(lifetimes: Sequence[Lifetime]) -> tuple[list[int], list[tuple[Dim, ...]]]:
    """The slot of each lifetime, and the distinct sizes of each slot's tenants."""
    estimate = size_evaluator(dict.fromkeys(symbols_in(life.nbytes for life in lifetimes), _TYPICAL_SIZE))
    assigned = [0] * len(lifetimes)
    tenants: list[dict[Dim, None]] = []
    capacity: list[int] = []
    busy: list[tuple[int, int]] = []
    free: list[int] = []  # the last to be freed comes last, and is the likeliest to be in the cache
    for position in sorted(range(len(lifetimes)), key=lambda i: lifetimes[i].first):
        life = lifetimes[position]
        while busy and busy[0][0] < life.first:
            free.append(heapq.heappop(busy)[1])
        need = estimate(life.nbytes)
        if free:
            # The tightest fit, or failing that the slot that has to grow least.
            slot = min(reversed(free), key=lambda s: (capacity[s] < need, abs(capacity[s] - need)))
            free.remove(slot)
        else:
            slot = len(tenants)
            tenants.append({})
            capacity.append(0)
        tenants[slot][life.nbytes] = None
        capacity[slot] = max(capacity[slot], need)
        assigned[position] = slot
        heapq.heappush(busy, (life.last, slot))
    return assigned, [tuple(sizes) for sizes in tenants]
