"""Invert an operator's index map, so that it can follow an element that has just been computed."""

from collections.abc import Sequence

from hidet_core.ir.expr import Expr, Readable, Var, as_expr
from hidet_core.ir.shapes import reshape_indices
from hidet_core.ir.simplifier import simplify
from hidet_core.ir.task import Task
from hidet_core.ir.traverse import loads


def output_indices(task: Task, source: Readable, indices: Sequence[Expr]) -> tuple[Expr, ...] | None:
    """The one output element that reads `source[indices]`.

    None unless the task reads each element of `source` exactly once: in place, transposed or reshaped.
    """
    formula = task.formula
    if formula is None:
        return None
    if task.is_view:
        return reshape_indices(indices, source.shape, formula.shape) if source is task.inputs[0] else None
    sites = {tuple(map(simplify, load.indices)) for load in loads(formula.value) if load.tensor is source}
    if len(sites) != 1:
        return None
    inverse: dict[Expr, Expr] = {}
    for read, index, size in zip(sites.pop(), indices, source.shape, strict=True):
        if size != 1:
            if not isinstance(read, Var) or read in inverse or read.extent is not as_expr(size):
                return None
            inverse[read] = index
    if not all(axis in inverse or size == 1 for axis, size in zip(formula.axes, formula.shape, strict=True)):
        return None
    return tuple(inverse.get(axis, as_expr(0)) for axis in formula.axes)
