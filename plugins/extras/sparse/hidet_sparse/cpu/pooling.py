"""Global pooling: parallel over the batches and strips of columns, each of which walks down its own rows."""

from hidet_core import Schedule, Target, Task
from hidet_core.ir import accumulator_type, ceil_div, combine, float64, identity, primitives
from hidet_lang import Script, cast, grid, register_tensor, script
from hidet_sparse.operators.features import PoolTask, pooled

_STRIP = 64


def _pool(task: Task, target: Target) -> Script:
    (x, boundaries), (y,), kind = task.inputs, task.outputs, task.attrs["kind"]
    (batches, columns), fold = y.shape, "max" if kind == "max" else "sum"
    wide = accumulator_type(x.dtype) if kind == "max" else float64

    @script
    def pool() -> None:
        for batch, strip in grid(batches, ceil_div(columns, _STRIP), attrs="pp"):
            first, end = primitives.max(boundaries[batch], 0), primitives.min(boundaries[batch + 1], x.shape[0])
            totals, width = register_tensor(wide, [_STRIP]), min(_STRIP, columns - strip * _STRIP)
            for j in grid(_STRIP, attrs="v"):
                totals[j] = identity(fold, wide)
            for i, j in grid(end - first, width, attrs=".v"):
                totals[j] = combine(fold, totals[j], cast(x[first + i, strip * _STRIP + j], wide))
            for j in grid(width):
                y[batch, strip * _STRIP + j] = pooled(kind, totals[j], end - first)

    return pool


SCHEDULE = Schedule("global_pool", "cpu", _pool, task=PoolTask)
