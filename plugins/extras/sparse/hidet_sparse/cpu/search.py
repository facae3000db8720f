"""The kernel map, by merging. Sorted queries are still sorted after a step is added, so a cursor only moves forwards.

parallel over chunks of the queries
    for each run of steps                      the offsets that differ only on the last axis
        find the cursor's start by bisection
        for each query:  move the cursor to the first step, and list the query if a key lies within the run
        for each step:   look on from the cursor of each listed query
"""

from hidet_core import Schedule, Target, Task
from hidet_core.ir import ceil_div
from hidet_lang import Script, cast, grid, register_tensor, script
from hidet_lang.types import i32, i64
from hidet_sparse.operators.keys import SENTINELS, SearchTask

_CHUNK = 1024


def _search(task: Task, target: Target) -> Script:
    (keys, rows, queries, steps), (y,) = task.inputs, task.outputs
    (sources,), (runs, length, count) = rows.shape, y.shape

    @script
    def search() -> None:
        for chunk, run in grid(ceil_div(count, _CHUNK), runs, attrs="pp"):
            first, nearest = chunk * _CHUNK, steps[run, 0]
            cursor, end = cast(0, i64), cast(sources, i64)
            while cursor < end:
                middle = (cursor + end) >> 1
                if keys[middle] < queries[first] + nearest:
                    cursor = middle + 1
                else:
                    end = middle
            near, starts = register_tensor(i32, [_CHUNK + 1]), register_tensor(i32, [_CHUNK + 1])
            size, farthest, listed = min(_CHUNK, count - first), steps[run, length - 1], cast(0, i64)
            for i in grid(size):
                query = queries[first + i]
                # Most moves are short, and no branch could predict them.
                cursor += sum([cast(keys[cursor + ahead] < query + nearest, i64) for ahead in range(SENTINELS)])
                while keys[cursor] < query + nearest:
                    cursor += 1
                near[listed], starts[listed] = i, cursor
                listed += cast(keys[cursor] <= query + farthest, i64)
            found = register_tensor(i32, [_CHUNK])
            for j in grid(length):
                step = steps[run, j]
                for i in grid(_CHUNK, attrs="v"):
                    found[i] = -1
                for entry in grid(listed):
                    wanted, at = queries[first + near[entry]] + step, cast(starts[entry], i64)
                    while keys[at] < wanted:  # only under a dilation
                        at += 1
                    hit = cast(keys[at] == wanted, i32)
                    found[near[entry]], starts[entry] = rows[min(at, sources - 1)] | (hit - 1), at + hit
                for i in grid(size, attrs="v"):
                    y[run, j, first + i] = found[i]

    return search


SCHEDULE = Schedule("merge_search", "cpu", _search, task=SearchTask)
