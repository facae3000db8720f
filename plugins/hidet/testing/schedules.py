"""Check a schedule against the generic kernel."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np
from attrs import evolve

from hidet.testing.building import Shapes, generic_only, placed, preferring, trace, without
from hidet.testing.results import compare, expect, magnitudes
from hidet_core import DataType, HidetValueError, Schedule, Target, Task, Tensor, asarray, data_type
from hidet_core.build.schedule import SCHEDULES
from hidet_core.ir import DTypeLike

# An installed schedule is another object if its hook makes it anew.
_identity = attrgetter("name", "backend", "priority")


def _shapes(shapes: Shapes, trials: int, largest: int, random: np.random.Generator) -> Iterator[list[tuple[int, ...]]]:
    """Every free size is 0, then 1, and then at random."""
    free = sorted({size for shape in shapes for size in shape if isinstance(size, str)})
    for trial in range(trials + 2):
        sizes = {name: trial if trial < 2 else int(random.integers(1, largest + 1)) for name in free}
        yield [tuple(sizes[size] if isinstance(size, str) else size for size in shape) for shape in shapes]


def _values(shape: tuple[int, ...], dtype: DataType, random: np.random.Generator) -> Tensor:
    values = random.standard_normal(shape) if dtype.is_float() else random.integers(0, 8, shape)
    return asarray(np.asarray(values).astype(dtype.numpy))


def check_schedule(
    schedule: Schedule,
    fn: Callable[..., Any],
    shapes: Shapes,
    *,
    dtype: DTypeLike = "float32",
    space: int = 1,
    trials: int = 8,
    largest: int = 70,
    seed: int = 0,
    tolerance: float | None = None,
) -> None:
    """`schedule` must take part in the build of `fn`, and give what the CPU's generic kernels do, installed or not.

    `shapes` has names for the free sizes, which are tried at 0, at 1, and at `trials` random values up to `largest`,
    unless the graph refuses them. The default is checked, and each candidate of the search `space`.
    """
    host, names = trace(fn, shapes, [dtype] * len(shapes))
    graph, random, accepted = placed(host, schedule.backend), np.random.default_rng(seed), []
    with (
        generic_only(),
        without(SCHEDULES, lambda other: _identity(other) == _identity(schedule)),
    ):
        generic = host.build()
    for fixed in _shapes(shapes, trials, largest, random):
        with suppress(HidetValueError):
            generic.graph_execution.signature.bind(fixed)
            accepted.append(fixed)
    expect(accepted, "the graph accepts none of the sizes that were tried")

    offered: dict[Task, list[Mapping[str, Any]]] = {}
    turn, tried = 0, list[Mapping[str, Any]]()

    def implement(task: Task, target: Target) -> Any:
        offered[task] = [
            {},
            *(knobs for level in range(space) for knobs in schedule.candidates(task, target, level + 1)),
        ]
        tried.append(offered[task][turn % len(offered[task])])
        return schedule.implement(task, target, **tried[-1])

    with preferring(evolve(schedule, implement=implement)):
        while turn < max(map(len, offered.values()), default=1):
            tried.clear()
            compiled = graph.build()
            expect(tried, f"the schedule {schedule.name!r} applies to no task of\n{graph}")
            # New values, and the reference last: an element that is never written cannot find its answer in old memory.
            inputs = [[_values(shape, data_type(dtype), random) for shape in fixed] for fixed in accepted]
            found = [compiled.run_async([x.to(device=schedule.backend) for x in given]) for given in inputs]
            wanted = [dict(zip(names, generic.run_async(given), strict=True)) for given in inputs]
            scales = magnitudes(wanted)
            for fixed, outputs, expected in zip(accepted, found, wanted, strict=True):
                compare(f"with the knobs {tried}, on {fixed}", outputs, expected, tolerance, scales)
            turn += 1
