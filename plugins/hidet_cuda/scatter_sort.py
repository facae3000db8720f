"""Scatter and sort. Neither uses atomics, so one input always gives the same bits.

scatter:  a thread for each point of the axes along which updates cannot meet; it takes the other axes in order

sort:     a block for each line, which merges runs of 1, 2, 4, ... positions through the workspace.
          An element's new place is its place in its own run, plus the number of elements ahead of it in the
          other, which a binary search finds.
"""

from typing import Any

from hidet_core import Schedule, Target, Task, TensorNode
from hidet_core.ir import (
    Expr,
    Failure,
    ScatterCompute,
    SortCompute,
    as_shape,
    ceil_div,
    combine,
    fail,
    int64,
    logical_and,
    substitute,
    unravel,
    volume,
)
from hidet_lang import Script, attrs, cast, grid, inline, script, workspace
from hidet_lang.cuda import WARP, blockIdx, flat_launch, syncthreads, threadIdx

_THREADS_TO_SORT = 512


def _scatter(task: Task, target: Target) -> Script:
    y = task.primitive
    assert isinstance(y, ScatterCompute)
    apart = [point for point in y.points if y.is_independent(point)]
    in_order = [point for point in y.points if not y.is_independent(point)]
    shape = as_shape(point.extent for point in apart)

    @script
    def scatter() -> None:
        number = flat_launch(volume(shape))
        if number < volume(shape):
            for steps in grid([point.extent for point in in_order]):
                point = dict(zip(apart + in_order, (*unravel(number, shape), *steps), strict=True))
                if substitute(y.where, point):
                    place = [substitute(index, point) for index in y.target]
                    if logical_and(*((i >= 0) & (i < size) for i, size in zip(place, y.shape, strict=True))):
                        update = substitute(y.update, point)
                        y[place] = update if y.kind == "replace" else combine(y.kind, y[place], update)
                    else:
                        _ = fail(Failure.INDEX_OUT_OF_RANGE, int64)

    return scatter


def _is_less(a: Expr, b: Expr) -> Any:
    """NaN is the largest."""
    return (a < b) | ((a == a) & (b != b)) if a.dtype.is_float() else a < b


@inline
def _is_strictly_ahead(y: SortCompute, keys: TensorNode, line: Expr, first: Expr, second: Expr) -> Any:
    lead = cast(0, "int32")
    for column in grid(y.grid[-1]):
        a, b = keys[line, first, column], keys[line, second, column]
        if lead == 0:
            lead = cast(_is_less(a, b), "int32") - cast(_is_less(b, a), "int32")
    return lead == (-1 if y.descending else 1)


def _sort(task: Task, target: Target) -> Script:
    y = task.primitive
    assert isinstance(y, SortCompute)
    length, columns, others = y.grid[y.axis], y.grid[-1], y.shape[: y.axis] + y.shape[y.axis + 1 :]
    threads = min(_THREADS_TO_SORT, WARP * max(1, -(-length // WARP))) if isinstance(length, int) else _THREADS_TO_SORT

    def at(position: Any) -> tuple[Any, ...]:
        outer = unravel(blockIdx.x, others)
        return *outer[: y.axis], position, *outer[y.axis :]

    def share(count: Any) -> Any:
        """How many of `count` positions this thread has."""
        return ceil_div(count - threadIdx.x, threads)

    @script
    def sort() -> None:
        attrs.func_kind = "cuda_kernel"
        attrs.cuda.grid_dim = volume(others)
        attrs.cuda.block_dim = threads
        keys = workspace(y.value.dtype, [volume(others), length, columns])
        order, line = workspace(int64, [volume(others), 2, length]), blockIdx.x
        for step in grid(share(length)):
            i = step * threads + threadIdx.x
            order[line, 0, i] = i
            for column in grid(columns):
                keys[line, i, column] = substitute(y.value, dict(zip(y.points, (*at(i), column), strict=True)))
        syncthreads()
        level = cast(0, int64)
        while 1 << level < length:
            for step in grid(share(length)):
                i = step * threads + threadIdx.x
                run, own = i >> level, order[line, level & 1, i]
                start = min((run ^ 1) << level, length)
                low, high = start, min(start + (1 << level), length)
                while low < high:
                    middle = (low + high) >> 1
                    other, is_later = order[line, level & 1, middle], (run & 1) == 1
                    # Of equal elements, those of the earlier run go first.
                    swapped = _is_strictly_ahead(y, keys, line, own if is_later else other, other if is_later else own)
                    if swapped != is_later:
                        low = middle + 1
                    else:
                        high = middle
                order[line, ~level & 1, i - ((run & 1) << level) + low - start] = own
            syncthreads()
            level += 1
        for step in grid(share(y.shape[y.axis])):
            y[at(step * threads + threadIdx.x)] = order[line, level & 1, step * threads + threadIdx.x]

    return sort


SCATTER = Schedule("scatter", "cuda", _scatter, primitive=ScatterCompute, priority=-100)
SORT = Schedule("sort", "cuda", _sort, primitive=SortCompute, priority=-100)
