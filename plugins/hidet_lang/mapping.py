"""Task mappings: which worker visits which points of a shape, and in what order.

spatial(2, 2)            repeat(1, 2) * spatial(2, 2)          spatial(2, 2) * repeat(1, 2)
   0 1                          0 1 0 1                               0 0 1 1
   2 3                          2 3 2 3                               2 2 3 3
"""

from __future__ import annotations

import math

from attrs import frozen

from hidet_core import HidetValueError
from hidet_core.ir import Dim, Expr, Shape, as_expr, as_shape, cast, int64, logical_and, simplify, unravel, volume
from hidet_lang.builder import current
from hidet_lang.loops import Loops, grid

__all__ = ["TaskMapping", "auto_map", "repeat", "spatial"]


@frozen(eq=False)
class _Level:
    """Each point has its own worker if `attrs` is None. Otherwise one worker loops over all, as in `grid`."""

    shape: Shape
    attrs: str | None


@frozen(eq=False)
class TaskMapping:
    """Levels of tiling, outermost first. `outer * inner` puts a copy of `inner` at each point of `outer`."""

    _levels: tuple[_Level, ...]

    @property
    def task_shape(self) -> Shape:
        """The shape of all the points."""
        return tuple(map(volume, zip(*(level.shape for level in self._levels), strict=True)))

    @property
    def num_workers(self) -> Dim:
        """The number of workers that share the points."""
        return volume(size for level in self._levels if level.attrs is None for size in level.shape)

    def __mul__(self, inner: TaskMapping) -> TaskMapping:
        if len(inner.task_shape) != len(self.task_shape):
            raise HidetValueError(
                f"cannot nest mappings of shapes {list(self.task_shape)} and {list(inner.task_shape)}"
            )
        return TaskMapping(self._levels + inner._levels)

    def spatial(self, *shape: Dim) -> TaskMapping:
        """`self * spatial(*shape)`."""
        return self * spatial(*shape)

    def repeat(self, *shape: Dim, attrs: str | None = None) -> TaskMapping:
        """`self * repeat(*shape)`."""
        return self * repeat(*shape, attrs=attrs)

    def on(self, worker: Dim) -> Loops:
        """The points of `worker`, for a script's `for`. A worker that the mapping does not have visits none."""
        number = current().snapshot(cast(worker, int64))
        shared = [size for level in self._levels if level.attrs is None for size in level.shape]
        coordinates = iter(unravel(number, shared))
        nests: list[Loops] = []
        point: list[Expr] = [as_expr(0)] * len(self.task_shape)
        for level in self._levels:
            own = tuple(next(coordinates) for _ in level.shape) if level.attrs is None else ()
            nests.append(Loops((), own) if level.attrs is None else grid(level.shape, attrs=level.attrs))
            point = [
                outer * size + inner for outer, size, inner in zip(point, level.shape, nests[-1].indices, strict=True)
            ]
        loops = tuple(loop for nest in nests for loop in nest.loops)
        exists = logical_and(number >= 0, number < self.num_workers)
        return Loops(loops, tuple(map(simplify, point)), exists, scalar=len(point) == 1)


def spatial(*shape: Dim) -> TaskMapping:
    """Each point has its own worker, numbered in row-major order."""
    return TaskMapping((_Level(as_shape(shape), None),))


def repeat(*shape: Dim, attrs: str | None = None) -> TaskMapping:
    """One worker visits every point, in row-major order. `attrs` marks the loops, as in `grid`."""
    return TaskMapping((_Level(as_shape(shape), "." * len(shape) if attrs is None else attrs),))


def auto_map(*shape: int, workers: int) -> TaskMapping:
    """Share `shape` evenly among `workers`, with neighbouring workers on neighbouring points of the last axes."""
    across: list[int] = []
    left = workers
    for size in reversed(shape):
        across.insert(0, math.gcd(size, left))
        left //= across[0]
    if left != 1:
        raise HidetValueError(f"{workers} workers cannot share the shape {list(shape)} evenly")
    return repeat(*(size // part for size, part in zip(shape, across, strict=True))).spatial(*across)
