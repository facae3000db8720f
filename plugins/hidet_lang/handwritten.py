"""Tasks that bring their own kernels, through `implement_cpu` or its like for another back end."""

import copy
import hashlib
import tempfile
from collections.abc import Sequence

import hidet_lang
from hidet_core import FlowGraph, HidetTypeError, Operator, PassContext, Schedule, Task, Tensor, blame

_PRIORITY = 1_000_000


class HandwrittenTask(Task):
    """A definition, with candidate `kernels` for `backend`.

    They may treat their tensors as plain memory, so nothing is fused into them and they never run in place.
    """

    is_opaque = True

    def __init__(self, task: Task, backend: str, modules: Sequence["hidet_lang.IRModule"]) -> None:
        # Equal attributes stand for equal code, so the kernels' text is among them.
        text = hashlib.sha256("\n".join(map(str, modules)).encode()).hexdigest()
        attributes = {"task": type(task).__qualname__, "attributes": task.attrs, "kernels": text}
        super().__init__(task.name, task.inputs, task.outputs, attributes=attributes, guards=task.guards)
        self.backend, self.kernels = backend, [module.kernel_for(task, backend) for module in modules]
        self.formula = None

    def candidates(self) -> list["HandwrittenTask"]:
        """The same task with each one of its kernels."""
        clones = [copy.copy(self) for _ in self.kernels]
        for number, clone in enumerate(clones):
            clone.kernels, clone.attrs = [self.kernels[number]], self.attrs | {"candidate": number}
        return clones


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
    if not modules or not all(isinstance(module, hidet_lang.IRModule) for module in modules):
        raise HidetTypeError(f"{culprit} must return an ir_module(), a list of them or NotImplemented, not {given!r}")
    return HandwrittenTask(task, backend, modules)


def adopt_kernels(graph: FlowGraph, context: PassContext) -> FlowGraph:
    """The graph with each task `with_own_kernels`."""
    backend = context.configs["target"].backend

    def adopt(op: Operator, inputs: list[Tensor]) -> list[Tensor] | None:
        if op.task is None or (task := with_own_kernels(op.task, backend)) is op.task:
            return None
        clone = op.with_inputs(inputs)
        clone.task = task
        return clone.outputs

    return graph.transform(adopt)


def schedule(backend: str) -> Schedule:
    """The schedule that runs the kernels which a task has brought."""
    return Schedule(
        "handwritten",
        backend,
        lambda task, target, candidate=0: task.kernels[candidate],
        task=HandwrittenTask,
        applies=lambda task, target: task.backend == target.backend,
        candidates=lambda task, target, space: [{"candidate": i} for i in range(1, len(task.kernels))],
        priority=_PRIORITY,
    )
