"""Tasks that bring their own kernels, through `implement_cpu` or its like for another back end."""

import copy
import hashlib
import tempfile
from collections.abc import Sequence
from typing import Any

from hidet_core.build.modules import KernelModule
from hidet_core.build.schedule import Schedule
from hidet_core.errors import HidetTypeError, blame
from hidet_core.graph.flow_graph import FlowGraph
from hidet_core.ir.task import Task
from hidet_core.plugin.hooks import hookimpl
from hidet_core.tensor.storage import BACKENDS
from hidet_core.tensor.tensor import Tensor

_PRIORITY = 1_000_000


class HandwrittenTask(Task):
    """A definition, with rival `kernels` for `backend`.

    They may treat their tensors as plain memory, so nothing is fused into them and they never run in place.
    """

    is_opaque = True

    def __init__(self, task: Task, backend: str, modules: Sequence[KernelModule]) -> None:
        # Equal attributes stand for equal code, so the kernels' text is among them.
        text = hashlib.sha256("\n".join(map(str, modules)).encode()).hexdigest()
        attributes = {"task": type(task).__qualname__, "attributes": task.attrs, "kernels": text}
        super().__init__(task.name, task.inputs, task.outputs, attributes=attributes, guards=task.guards)
        self.backend, self.kernels = backend, [module.kernel_for(task, backend) for module in modules]
        self.formula = None

    def candidates(self) -> list["HandwrittenTask"]:
        """The same task with each one of its kernels."""
        twins = [copy.copy(self) for _ in self.kernels]
        for number, twin in enumerate(twins):
            twin.kernels, twin.attrs = [self.kernels[number]], self.attrs | {"candidate": number}
        return twins


def with_own_kernels(task: Task, backend: str) -> Task:
    """The task with the kernels that it has for `backend`; or as it is, if it has none."""
    method = f"implement_{backend}"
    if not hasattr(task, method):
        return task
    culprit = f"{method} of the task {task.name!r}"
    with blame(culprit), tempfile.TemporaryDirectory(prefix="hidet-task-") as working_dir:
        given = getattr(task, method)(working_dir)
    if given is NotImplemented:
        return task
    modules = list(given) if isinstance(given, list | tuple) else [given]
    if not modules or not all(isinstance(module, KernelModule) for module in modules):
        raise HidetTypeError(f"{culprit} must return an ir_module(), a list of them or NotImplemented, not {given!r}")
    return HandwrittenTask(task, backend, modules)


def adopt_kernels(graph: FlowGraph, backend: str) -> FlowGraph:
    """The graph with each task `with_own_kernels`."""
    new: dict[Tensor, Tensor] = {}
    for op in graph.nodes:
        task = op.task and with_own_kernels(op.task, backend)
        if task is not op.task or any(x in new for x in op.inputs):
            op.retrace(new).task = task
    return graph.with_outputs([new.get(y, y) for y in graph.outputs]) if new else graph


def _implement(task: HandwrittenTask, target: object, candidate: int = 0) -> Any:
    return task.kernels[candidate]


@hookimpl
def register_schedule() -> list[Schedule]:
    return [
        Schedule(
            "handwritten",
            name,
            _implement,
            task=HandwrittenTask,
            applies=lambda task, target: task.backend == target.backend,
            candidates=lambda task, target, space: [{"candidate": i} for i in range(1, len(task.kernels))],
            priority=_PRIORITY,
        )
        for name in dict.fromkeys(driver.name for driver in BACKENDS.records())
    ]
