"""A radix sort of keys, which looks only at the bits that they use; and the small kernels around it.

for each digit, lowest first
    parallel over parts of the keys:  count each value of the digit
    turn the counts into places, by value and then by part, which keeps the sort stable
    parallel over the parts:          move each key, and its position, to its place
"""

from hidet_core import THREADS, Schedule, Target, Task
from hidet_core.ir import SortCompute, ceil_div, primitives
from hidet_lang import Script, cast, grid, script, workspace
from hidet_lang.types import i32, i64
from hidet_sparse.operators.keys import BoxTask, InverseTask, SortKeysTask

_WIDEST_DIGIT = 11
_SMALLEST_PART = 4096


def _sort(task: Task, target: Target) -> Script:
    (given,), (y,) = task.inputs, task.outputs
    (count,) = given.shape
    parts = primitives.max(1, primitives.min(THREADS, count // _SMALLEST_PART))
    share = ceil_div(count, parts)

    @script
    def sort_keys() -> None:
        keys, order = workspace(i64, [2, count]), workspace(i32, [2, count])
        places, seen = workspace(i32, [parts, 1 << _WIDEST_DIGIT]), workspace(i64, [parts, 2])
        for part in grid(parts, attrs="p"):
            used, descents, first = cast(0, i64), cast(0, i64), part * share
            for item in grid(min(share, count - first)):
                i = first + item
                keys[0, i], order[0, i] = given[i], i
                used = used | given[i]
                descents += cast(given[i] < given[max(i - 1, 0)], i64)
            seen[part, 0], seen[part, 1] = used, descents
        all_used, all_descents, bits = cast(0, i64), cast(0, i64), cast(0, i64)
        for part in grid(parts):
            all_used = all_used | seen[part, 0]
            all_descents += seen[part, 1]
        while all_descents > 0 and all_used >> bits > 0:
            bits += 1
        digits = ceil_div(bits, _WIDEST_DIGIT)
        width = ceil_div(bits, max(digits, 1))
        for digit in grid(digits):
            side, shift, mask = digit & 1, digit * width, (1 << width) - 1
            for part in grid(parts, attrs="p"):
                for value in grid(mask + 1, attrs="v"):
                    places[part, value] = 0
                for item in grid(share):
                    if part * share + item < count:
                        places[part, keys[side, part * share + item] >> shift & mask] += 1
            before = cast(0, i32)
            for value, part in grid(mask + 1, parts):
                here = places[part, value]
                places[part, value] = before
                before += here
            for part in grid(parts, attrs="p"):
                for item in grid(share):
                    if part * share + item < count:
                        key = keys[side, part * share + item]
                        place = places[part, key >> shift & mask]
                        places[part, key >> shift & mask] = place + 1
                        keys[1 - side, place], order[1 - side, place] = key, order[side, part * share + item]
        for i in grid(count, attrs="p"):
            y[i] = order[digits & 1, i]

    return sort_keys


def _inverse(task: Task, target: Target) -> Script:
    (order,), (rank,) = task.inputs, task.outputs

    @script
    def inverse() -> None:
        for position in grid(order.shape[0]):  # threads would fight over the lines of `rank`
            rank[order[position]] = position

    return inverse


def _box(task: Task, target: Target) -> Script:
    (points,), (box,) = task.inputs, task.outputs
    axes, count = points.shape

    @script
    def bounds() -> None:
        for axis in grid(axes, attrs="p"):
            low = points[axis, 0] if count > 0 else 0
            high = low
            for i in grid(count):  # few vector units can compare int64
                low, high = min(low, points[axis, i]), max(high, points[axis, i])
            box[0, axis], box[1, axis] = low, high

    return bounds


BOX = Schedule("box", "cpu", _box, task=BoxTask)
SORT = Schedule("radix_sort", "cpu", _sort, task=SortKeysTask, primitive=SortCompute)
INVERSE = Schedule("inverse", "cpu", _inverse, task=InverseTask)
