"""The kernel map, by merging. Sorted queries are still sorted after a step is added, so a cursor only moves forwards.

parallel over chunks of the queries
    for each run of steps                      the offsets that differ only on the last axis
        find the cursor's start by bisection
        for each query
            move the cursor to the first step, and look on from there for the others
"""

from hidet_core import Schedule, Target, Task
from hidet_core.ir import ceil_div
from hidet_lang import Script, cast, grid, script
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
            for turn in grid(_CHUNK):
                if first + turn >= count:
                    break
                query = queries[first + turn]
                # Most moves are short, and no branch could predict them.
                cursor += sum([cast(keys[cursor + ahead] < query + nearest, i64) for ahead in range(SENTINELS)])
                while keys[cursor] < query + nearest:
                    cursor += 1
                at = cursor
                for j in grid(length):
                    wanted = query + steps[run, j]
                    while keys[at] < wanted:
                        at += 1
                    hit, row = cast(keys[at] == wanted, i32), rows[at] if at < sources else -1
                    y[run, j, first + turn] = row | (hit - 1)
                    at += hit

    return search


SCHEDULE = Schedule("merge_search", "cpu", _search, task=SearchTask)
