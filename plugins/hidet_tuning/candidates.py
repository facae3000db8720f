"""What may run a fused kernel in place of its default."""

import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from functools import reduce

from attrs import Factory, define, evolve, field, frozen

from hidet_core import THREADS, KernelCode, PluginError, PluginWarning, Schedule, Target, Task, blame, find_schedules
from hidet_core.ir import Dim, Fusion, primitives, symbols_in
from hidet_core.runtime import Alternative, Plan, program
from hidet_tuning.records import digest


@frozen
class Config:
    """A schedule of `plugin` for `task`, and the keyword arguments for its `implement`."""

    plugin: str
    schedule: Schedule
    task: Task
    knobs: Mapping[str, bool | int | float | str] = Factory(dict)

    def __str__(self) -> str:
        knobs = ", ".join(f"{name}={value!r}" for name, value in self.knobs.items())
        subject = f"the schedule {self.schedule.name!r} of {self.plugin}, on the task {self.task.name!r}"
        return f"{subject}, with {knobs}" if knobs else subject

    def reject(self, reason: str) -> None:
        warnings.warn(f"{self}, is left out of tuning: {reason}", PluginWarning, stacklevel=1)


@define(eq=False)
class Candidate:
    """A config with its code. `ratios` has its time over the default's, at each timed sample where the kernel runs."""

    config: Config
    code: KernelCode
    digest: str = field(init=False, default=Factory(lambda self: code_digest(self.code), takes_self=True))
    ratios: dict[int, float] = Factory(dict)
    exact: bool = True


def code_digest(code: KernelCode) -> str:
    return digest(repr(code))


def _is_knob(name: object, value: object) -> bool:
    plain = type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
    return isinstance(name, str) and plain


def _variations(base: Config, target: Target, space: int) -> list[Config]:
    with blame(f"{base},"):
        listed = list(base.schedule.candidates(base.task, target, space))
    for knobs in listed:
        if not isinstance(knobs, Mapping) or not all(itertools.starmap(_is_knob, knobs.items())):
            raise PluginError(
                f"{base}, offers the candidate {knobs!r}; "
                "expected a dict of Python numbers, booleans and strings by name"
            )
    return [Config(base.plugin, base.schedule, base.task, dict(knobs)) for knobs in [{}, *listed]]


def _takes_prologues(base: Config, fusion: Fusion) -> bool:
    with blame(f"{base},"):
        accepted = base.schedule.prologues(fusion.task)
    return all(position in accepted for position, x in enumerate(fusion.task.inputs) if x in fusion.prologues)


def list_configs(fusion: Fusion, target: Target, space: int) -> list[list[Config]]:
    """Those that each search space from 1 to `space` adds. Schedules alternate, so a time limit shuts none out."""
    default, *others = (Config(x.plugin, x.record, fusion.task) for x in find_schedules(fusion.task, target))
    bases = [default, *(x for x in others if x.schedule.task is not Task and _takes_prologues(x, fusion))]
    seen, spaces = [default], []
    for level in range(1, space + 1):
        before = len(seen)
        for row in itertools.zip_longest(*(_variations(base, target, level) for base in bases)):
            seen += [config for config in row if config is not None and config not in seen]
        spaces.append(seen[before:])
    return spaces


def _with_alternatives(plan: Plan, weights: int, offered: Sequence[Sequence[tuple[Alternative, Dim]]]) -> Plan:
    """The plan, which takes so many `weights`, with new alternatives for each step.

    Each is `offered` with the bytes of scratch memory that it needs, and gets its `buffers` here. It borrows its
    step's scratch slot, which grows to suit, or a last slot that all share; or, for a data-dependent size, a block.
    """
    first = len(plan.signature.inputs) + len(plan.signature.outputs) + weights
    slots = {first + i: dict.fromkeys(slot) for i, slot in enumerate(plan.slots)}
    on_entry, blocks = {THREADS, *plan.signature.symbols}, plan.program.blocks
    shared, steps, allocations = first + len(slots), [], {}
    block = shared + 1
    for position, (step, pairs) in enumerate(zip(plan.steps, offered, strict=True)):
        count, alternatives, on_demand = len(step.inputs) + len(step.outputs), [], []
        own = next((buffer for buffer in step.buffers[count:] if buffer not in blocks), shared)
        for alternative, nbytes in pairs:
            scratch = () if nbytes == 0 else (own,) if on_entry.issuperset(symbols_in([nbytes])) else (block,)
            if scratch == (own,):
                slots.setdefault(own, {})[nbytes] = None
            elif scratch:
                on_demand.append(nbytes)
            alternatives.append(evolve(alternative, buffers=step.buffers[:count] + scratch))
        steps.append(evolve(step, alternatives=tuple(alternatives)))
        if on_demand:
            allocations[position] = [program.Allocate(block, reduce(primitives.max, on_demand), step.sources)]
    if allocations:
        slots |= {shared: slots.get(shared, {0: None}), block: {0: None}}
    code = plan.program.transform(lambda x: [*allocations.get(x.step, ()), x] if isinstance(x, program.Launch) else [x])
    return evolve(plan, slots=tuple(map(tuple, slots.values())), steps=tuple(steps), program=code)


def with_candidates(
    plan: Plan, weights: int, defaults: Sequence[KernelCode], candidates: Mapping[int, Sequence[Candidate]]
) -> tuple[Plan, list[KernelCode]]:
    """The plan, which takes so many `weights`, with each kernel's `candidates` as alternatives; and all its kernels."""
    kernels, offered = list(defaults), {kernel: [] for kernel in candidates}  # type: ignore[var-annotated]
    for kernel, own in candidates.items():
        for each in own:
            config, sizes = each.config, tuple(map(plan.symbols.index, each.code.symbols))
            new = Alternative(config.plugin, config.schedule.name, config.knobs, len(kernels), (), sizes, each.exact)
            offered[kernel].append((new, each.code.workspace_bytes))
            kernels.append(each.code)
    return _with_alternatives(plan, weights, [offered.get(step.kernel, ()) for step in plan.steps]), kernels
