"""Check a schedule against the generic kernel."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from attrs import evolve

from hidet.testing.building import Shapes, generic_only, placed, preferring, trace
from hidet.testing.results import compare, expect
from hidet_core import HidetValueError, Schedule, Target, Task, Tensor, asarray, data_type
from hidet_core.ir import DTypeLike


def _inputs(shapes: Shapes, dtype: DTypeLike, trials: int, largest: int, seed: int) -> Iterator[list[Tensor]]:
    """Every free size is 0, then 1, and then at random."""
    random, kind = np.random.default_rng(seed), data_type(dtype)
    free = sorted({size for shape in shapes for size in shape if isinstance(size, str)})
    for trial in range(trials + 2):
        sizes = {name: trial if trial < 2 else int(random.integers(1, largest + 1)) for name in free}
        fixed = [[sizes[size] if isinstance(size, str) else size for size in shape] for shape in shapes]
        draw = random.standard_normal if kind.is_float() else lambda shape: random.integers(0, 8, shape)
        yield [asarray(np.asarray(draw(shape)).astype(kind.numpy)) for shape in fixed]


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
    """`schedule` must take part in the build of `fn`, and give what the generic kernels do. It need not be installed.

    `shapes` has names for the free sizes, which are tried at 0, at 1, and at `trials` random values up to `largest`,
    unless the graph refuses them. The default is checked, and each candidate of the search `space`.
    """
    host, names = trace(fn, shapes, [dtype] * len(shapes))
    graph, runs = placed(host, schedule.backend), []
    with generic_only():
        generic = graph.build()
    for given in _inputs(shapes, dtype, trials, largest, seed):
        inputs = [x.to(device=schedule.backend) for x in given]
        try:
            generic.graph_execution.signature.bind([x.shape for x in inputs])
        except HidetValueError:
            continue
        runs.append((inputs, dict(zip(names, generic.run_async(inputs), strict=True))))
    expect(runs, "the graph accepts none of the sizes that were tried")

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
            for inputs, expected in runs:
                way = f"with the knobs {tried}, on {[x.shape for x in inputs]}"
                compare(way, compiled.run_async(inputs), expected, tolerance)
            turn += 1
