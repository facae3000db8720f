"""The generic schedule: any task, straight from its definition.

Each stage is one loop nest, with intermediate stages in the workspace:

    parallel over the leading axes
        vectorised over the last axis              unless memory is contiguous along the reduction instead,
            the reductions, as serial loops        in which case that is the loop to be vectorised
"""

from typing import Any

from hidet_core import Schedule, Target, Task, TensorNode
from hidet_core.ir import (
    Computed,
    Expr,
    Load,
    Reduce,
    ScanCompute,
    accumulator_type,
    combine,
    identity,
    loads,
    replace_loads,
    strided_loads,
    walk,
)
from hidet_lang import Script, cast, grid, inline, script, workspace
from hidet_lang.ir import read_once


def _loop_kinds(stage: Computed) -> str:
    """A letter of `grid` for each axis."""
    moving = [position for position, size in enumerate(stage.shape) if size != 1]
    if not moving:
        return "p" * stage.ndim
    last = moving[-1]
    inner = [node.axes[-1] for node in walk(stage.value) if isinstance(node, Reduce)]
    along_reduction = min((strided_loads(stage.value, axis) for axis in inner), default=None)
    if along_reduction is not None and along_reduction < strided_loads(stage.value, stage.axes[last]):
        return "p" * stage.ndim
    return "p" * last + "v" + "." * (stage.ndim - last - 1)


def _element(stage: Computed, indices: Any, stored: dict[Any, TensorNode]) -> Expr:
    return replace_loads(stage.at(indices), lambda load: Load(stored.get(load.tensor, load.tensor), load.indices))


@inline
def _fill(stage: Computed, homes: list[TensorNode], stored: dict[Any, TensorNode]) -> None:
    for indices in grid(stage.shape, attrs=_loop_kinds(stage)):
        value = _element(stage, indices, stored)
        for home in homes:
            home[indices] = value


@inline
def _scan(stage: ScanCompute, homes: list[TensorNode], stored: dict[Any, TensorNode]) -> None:
    length, wide = stage.shape[stage.axis], accumulator_type(stage.dtype)
    others = stage.shape[: stage.axis] + stage.shape[stage.axis + 1 :]
    for line in grid(others, attrs="p" * len(others)):
        total = cast(identity(stage.kind, wide), wide)
        for step in grid(length):
            indices = (*line[: stage.axis], length - 1 - step if stage.reverse else step, *line[stage.axis :])
            before, term = total, cast(_element(stage, indices, stored), wide)
            total = combine(stage.kind, total, term)
            for home in homes:
                home[indices] = before if stage.exclusive else total


def _implement(task: Task, target: Target) -> Script:
    read_again = {load.tensor for stage in task.stages.values() for load in loads(stage.value)}

    @script
    def generic() -> None:
        # An output that a later stage reads is kept in the workspace too, since an epilogue may replace its store.
        stored = {node: workspace(node.dtype, node.shape) for node in task.stages if node in read_again}
        for node, stage in task.stages.items():
            homes = [home for home in (stored.get(node), node) if home in (*stored.values(), *task.outputs)]
            (_scan if isinstance(stage, ScanCompute) else _fill)(stage, homes, stored)

    return generic


GENERIC = Schedule("generic", "cpu", _implement, prologues=read_once, priority=-100)
