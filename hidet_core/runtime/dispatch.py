"""Which of its alternative kernels each step runs, for the sizes at hand."""

from collections.abc import Callable
from typing import TypeAlias

from attrs import frozen

from hidet_core.plugin.registry import Hook
from hidet_core.runtime.plan import Bucket, Choices, Plan
from hidet_core.tensor.tensor import Tensor

DryRun: TypeAlias = Callable[[Choices], tuple[list[Tensor], list[float]]]


@frozen
class Dispatcher:
    """`choose(plan, dry_run)` picks among a plan's alternatives, at sizes that its table lacks; None asks again later.

    `dry_run(choices)` runs the call in hand with no effect, and returns its outputs and each step's seconds.
    """

    name: str
    choose: Callable[[Plan, DryRun], Choices | None]
    priority: int = 0


DISPATCHERS = Hook.of("register_dispatcher", Dispatcher)


class Dispatch:
    """The plan's table has the buckets that were tuned. What a dispatcher chooses for others is kept in `learned`."""

    def __init__(self, plan: Plan, learned: dict[Bucket, Choices], may_dry_run: bool) -> None:
        self._plan, self._learned = plan, learned
        self._may_choose = may_dry_run and any(step.alternatives for step in plan.steps)

    def choose(self, bucket: Bucket, dry_run: DryRun) -> Choices | None:
        if (known := self._plan.table.get(bucket) or self._learned.get(bucket)) is not None:
            return known
        if not self._may_choose or not (dispatchers := DISPATCHERS.records()):
            return self._plan.defaults
        choices = dispatchers[0].choose(self._plan, dry_run)
        return choices and self._learned.setdefault(bucket, choices)
