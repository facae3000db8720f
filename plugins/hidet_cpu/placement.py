"""The kernels of the two primitive kinds of definition that move elements to places that data decides.

scatter:  parallel over the axes along which updates cannot meet
              in order over the others
                  check the target; vectorised along the last axis, if the row is contiguous in the target

sort:     parallel over the lines
              merge runs of 1, 2, 4, ... positions, keeping of each run only as many as the result needs
"""

from typing import Any

from hidet_core import Schedule, Target, Task, TensorNode
from hidet_core.ir import (
    Expr,
    Failure,
    ScatterCompute,
    SortCompute,
    ceil_div,
    combine,
    fail,
    int64,
    is_arithmetic,
    is_static,
    loads,
    logical_and,
    logical_not,
    logical_or,
    primitives,
    provable,
    simplify,
    substitute,
    variables,
    volume,
)
from hidet_lang import Script, cast, grid, inline, script, workspace


def _inside(indices: Any, shape: Any) -> Expr:
    return simplify(logical_and(*(logical_and(i >= 0, i < size) for i, size in zip(indices, shape, strict=True))))


def _row_axis(y: ScatterCompute) -> int | None:
    """The axis of the target that follows the last of the points, if a whole row is in range or out of it together."""
    if not y.points or y.points[-1] in variables(y.where) or not y.is_independent(y.points[-1]):
        return None
    moving = [axis for axis, index in enumerate(y.target) if y.points[-1] in variables(index)]
    if len(moving) != 1 or not is_arithmetic(index := y.target[moving[0]]):
        return None
    return moving[0] if provable(_inside([index], [y.shape[moving[0]]])) else None


@inline
def _put(y: ScatterCompute, place: Any, value: Expr) -> None:
    y[place] = value if y.kind == "replace" else combine(y.kind, y[place], value)


def _scatter(task: Task, target: Target) -> Script:
    y = task.primitive
    assert isinstance(y, ScatterCompute)
    row = _row_axis(y)
    outer = sorted(y.points[: None if row is None else -1], key=lambda point: not y.is_independent(point))
    kinds = "".join("p" if y.is_independent(point) else "." for point in outer)
    checked = [axis for axis in range(y.ndim) if axis != row]

    @script
    def scatter() -> None:
        for indices in grid([point.extent for point in outer], attrs=kinds):
            here = dict(zip(outer, indices, strict=True))
            if substitute(y.where, here):
                place = [substitute(y.target[axis], here) for axis in checked]
                if _inside(place, [y.shape[axis] for axis in checked]):
                    if row is None:
                        _put(y, place, substitute(y.update, here))
                    else:
                        for j in grid(y.grid[-1], attrs="v"):
                            point = here | {y.points[-1]: j}
                            along = substitute(y.target[row], point)
                            _put(y, [*place[:row], along, *place[row:]], substitute(y.update, point))
                else:
                    _ = fail(Failure.INDEX_OUT_OF_RANGE, int64)

    return scatter


def _precedes(y: SortCompute, a: Expr, b: Expr) -> Expr:
    low, high = (b, a) if y.descending else (a, b)
    if not a.dtype.is_float():
        return low < high  # type: ignore[no-any-return]
    return logical_or(low < high, logical_and(primitives.isnan(high), logical_not(primitives.isnan(low))))


@inline
def _overtakes(y: SortCompute, keys: TensorNode, later: Expr, earlier: Expr) -> Any:
    if is_static(y.grid[-1:]) and y.grid[-1] == 1:
        return _precedes(y, keys[later, 0], keys[earlier, 0])
    verdict = cast(False, "bool")
    for column in grid(y.grid[-1]):
        a, b = keys[later, column], keys[earlier, column]
        verdict = _precedes(y, a, b)
        if verdict or _precedes(y, b, a):
            break
    return verdict


def _sort(task: Task, target: Target) -> Script:
    y = task.primitive
    assert isinstance(y, SortCompute)
    axis, length, columns, count = y.axis, y.grid[y.axis], y.grid[-1], y.shape[y.axis]
    others = y.shape[:axis] + y.shape[axis + 1 :]

    def key(line: Any, position: Expr, column: Expr) -> Expr:
        return substitute(y.value, dict(zip(y.points, (*line[:axis], position, *line[axis:], column), strict=True)))

    @script
    def sort() -> None:
        for line in grid(others, attrs="p" * len(others)):
            keys, order = workspace(y.value.dtype, [length, columns]), workspace(int64, [2, length])
            for i in grid(length):
                order[0, i] = i
                for column in grid(columns):
                    keys[i, column] = key(line, i, column)
            width, side = cast(1, int64), cast(0, int64)
            while width < length:
                for pair in grid(ceil_div(length, 2 * width)):
                    start = pair * 2 * width
                    left, right = start, min(start + width, length)
                    left_end, right_end = min(right, start + count), min(right + min(width, count), length)
                    for i in grid(min(left_end - left + right_end - right, count)):
                        take_right = left >= left_end
                        if left < left_end and right < right_end:
                            take_right = _overtakes(y, keys, order[side, right], order[side, left])
                        order[1 - side, start + i] = order[side, right if take_right else left]
                        left, right = left + cast(not take_right, int64), right + cast(take_right, int64)
                width, side = 2 * width, 1 - side
            for i in grid(count):
                y[(*line[:axis], i, *line[axis:])] = order[side, i]

    return sort


def _read_once(task: Task) -> list[int]:
    y = task.primitive
    assert y is not None
    sites = [load.tensor for load in loads(*y.parts)]
    return [i for i, x in enumerate(task.inputs) if sites.count(x) == 1 and volume(x.shape) == y.work]


SCATTER = Schedule("scatter", "cpu", _scatter, primitive=ScatterCompute, prologues=_read_once, priority=-100)
SORT = Schedule("sort", "cpu", _sort, primitive=SortCompute, prologues=_read_once, priority=-100)
