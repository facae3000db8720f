"""Injective operators: elementwise arithmetic, and copies of every kind.

The trailing axes along which all loads are contiguous merge into one line, so that a tensor [.., 7, 7] or [.., 3]
still fills its vectors. A long line is cut into pieces for the threads:

    parallel over the other axes, and the pieces of the line
        vectorised along the piece
"""

from hidet_core import Schedule, Target, Task
from hidet_core.ir import (
    Call,
    GridCompute,
    Var,
    as_expr,
    ceil_div,
    simplify,
    strided_loads,
    unravel,
    variables,
    volume,
    walk,
)
from hidet_lang import Script, grid, script

_VECTORS_PER_PIECE = 256


def _merges(formula: GridCompute, split: int) -> bool:
    """Whether the axes from `split` on can be walked as one, with no strided load and no division."""
    line = Var("line", extent=as_expr(volume(formula.shape[split:])))
    value = simplify(formula.at([*formula.axes[:split], *unravel(line, formula.shape[split:])]))
    divisions = [node for node in walk(value) if isinstance(node, Call) and node.op == "floordiv"]
    return strided_loads(value, line) == 0 and not any(line in variables(node) for node in divisions)


def _implement(task: Task, target: Target) -> Script:
    formula, (y,) = task.formula, task.outputs
    assert formula is not None
    last = max((axis for axis, size in enumerate(formula.shape) if size != 1), default=0)
    split = next((axis for axis in range(last) if _merges(formula, axis)), last)
    outer, inner = formula.shape[:split], formula.shape[split:]
    length, piece = volume(inner), _VECTORS_PER_PIECE * target.lanes(y.dtype)
    short = isinstance(length, int) and length <= piece

    @script
    def elementwise() -> None:
        for *row, part in grid(*outer, ceil_div(length, piece), attrs="p" * (split + 1)):
            for j in grid(length if short else min(piece, length - part * piece), attrs="v"):
                indices = (*row, *unravel(part * piece + j, inner))
                y[indices] = formula.at(indices)

    return elementwise


SCHEDULE = Schedule("elementwise", "cpu", _implement, applies=lambda task, target: task.formula is not None)
