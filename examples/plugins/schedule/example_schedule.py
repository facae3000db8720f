"""A CPU schedule for the softmax of short rows. It joins the tuner's search, and is used where it wins.

x[row, 0] x[row, 1] x[row, 2]       A row is too short to fill a vector, so the lanes are rows.
...                                 Each item of parallel work is a `block` of rows.
"""

from typing import Any

from hidet_core import Schedule, Target, Task, hookimpl
from hidet_core.ir import ceil_div, float32, primitives
from hidet_lang import Script, grid, script
from hidet_ops.activation import SoftmaxTask

HIDET_INTERFACE = 2


def applies(task: Task, target: Target) -> bool:
    (x,) = task.inputs
    is_short = x.ndim == 2 and x.shape[1] in range(2, 9)
    return is_short and x.dtype is float32 and task.attrs == {"axis": 1, "log": False}


def implement(task: Task, target: Target, block: int = 256) -> Script:
    (x,), (y,) = task.inputs, task.outputs
    rows, classes = x.shape
    assert isinstance(classes, int)
    columns = list(range(classes))  # a loop over a list is unrolled

    @script
    def kernel() -> None:
        for part in grid(ceil_div(rows, block), attrs="p"):
            for offset in grid(min(block, rows - part * block), attrs="v"):
                i = part * block + offset
                values = [x[i, j] for j in columns]
                largest = max(*values)
                weights = [primitives.exp(value - largest) for value in values]
                total = sum(weights)
                for j in columns:
                    y[i, j] = weights[j] / total  # whatever follows the softmax is fused in here

    return kernel


def candidates(task: Task, target: Target, space: int) -> list[dict[str, Any]]:
    return [{"block": block} for block in ((32, 2048) if space == 1 else (16, 64, 1024))]


# Below the bundled schedule's priority of 0, it is not the default, and has to beat that in tuning.
SHORT_ROWS = Schedule(
    "short_rows", "cpu", implement, task=SoftmaxTask, applies=applies, candidates=candidates, priority=-1
)


@hookimpl
def register_schedule() -> list[Schedule]:
    return [SHORT_ROWS]
