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


def choose(plan: Plan, bucket: Bucket, learned: dict[Bucket, Choices], dry_run: DryRun | None) -> Choices | None:
    """From the plan's table if the bucket was tuned. What a dispatcher chooses for another is kept in `learned`."""
    if (known := plan.table.get(bucket) or learned.get(bucket)) is not None:
        return known
    if not (dry_run and any(step.alternatives for step in plan.steps) and DISPATCHERS.records()):
        return plan.defaults
    choices = DISPATCHERS.records()[0].choose(plan, dry_run)
    return choices and learned.setdefault(bucket, choices)
