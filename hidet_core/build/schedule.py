"""Schedules, and the choice of one for a task."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from attrs import field, frozen

from hidet_core.errors import blame
from hidet_core.ir.target import Target
from hidet_core.ir.task import Task
from hidet_core.plugin.registry import Contribution, Hook


@frozen
class Schedule:
    """A way to run tasks of class `task` on `backend`, where `applies`.

    `implement` returns a function of the kernel language that reads the task's inputs and stores each element of
    its outputs once, never reading them back. `prologues` gives the positions of the inputs into whose loads other
    operators may be fused: those that it reads about once, and only element by element.

    `candidates(task, target, space)` lists what the tuner may try at search space 1 or 2, besides the default: each is
    keyword arguments for `implement`, with numbers, booleans or strings as values. Space 2 includes space 1 whether
    or not it lists those again. A task's other schedules are tried too, unless they are for any task.

    A scatter or a sort is offered only to schedules whose `primitive` is `ScatterCompute` or `SortCompute`.
    """

    name: str
    backend: str
    implement: Callable[..., Any]
    task: type[Task] = field(default=Task, kw_only=True)
    primitive: type | None = field(default=None, kw_only=True)
    applies: Callable[[Any, Any], bool] = field(default=lambda task, target: True, kw_only=True)
    prologues: Callable[[Any], Collection[int]] = field(default=lambda task: (), kw_only=True)
    candidates: Callable[[Any, Any, int], Sequence[Mapping[str, Any]]] = field(
        default=lambda task, target, space: (), kw_only=True
    )
    priority: int = field(default=0, kw_only=True)


SCHEDULES = Hook.of("register_schedule", Schedule)


def describe(found: Contribution[Schedule], task: Task) -> str:
    return f"the schedule {found.record.name!r} of {found.plugin}, on the task {task.name!r},"


def find_schedules(task: Task, target: Target, *, specific: bool = False) -> Iterator[Contribution[Schedule]]:
    """Those that apply, strongest first; if `specific`, only those written for a particular class of task."""
    for found in SCHEDULES.contributions():
        schedule = found.record
        suits = schedule.backend == target.backend and isinstance(task, schedule.task)
        suits &= schedule.primitive is (task.primitive and type(task.primitive))
        if suits and not (specific and schedule.task is Task):
            with blame(describe(found, task)):
                applies = schedule.applies(task, target)
            if applies:
                yield found


def find_schedule(task: Task, target: Target, *, specific: bool = False) -> Contribution[Schedule] | None:
    """The default: the first of `find_schedules`."""
    return next(find_schedules(task, target, specific=specific), None)
