"""What may run a fused kernel in place of its default."""

import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import reduce

from attrs import Factory, define, evolve, field, frozen

from hidet_core import THREADS, KernelCode, PluginError, PluginWarning, Schedule, Target, Task, blame, find_schedules
from hidet_core.ir import Dim, Fusion, primitives, symbols_in
from hidet_core.runtime import Alternative, Plan, Step, program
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


def with_candidates(
    plan: Plan, weights: int, defaults: Sequence[KernelCode], candidates: Mapping[int, Sequence[Candidate]]
) -> tuple[Plan, list[KernelCode]]:
    """The plan, which takes so many `weights`, with each kernel's `candidates` as alternatives; and all its kernels.

    One that needs scratch memory borrows its step's slot, which grows to suit, or a last slot that all share. If that
    size is data-dependent, it gets a block after those.
    """
    listed = [each for own in candidates.values() for each in own]
    first = len(plan.signature.inputs) + len(plan.signature.outputs) + weights
    shared, block = first + len(plan.slots), first + len(plan.slots) + 1
    slots = dict(enumerate(map(dict.fromkeys, plan.slots), first))
    on_entry, blocks, asked = {THREADS, *plan.signature.symbols}, plan.program.blocks, defaultdict[int, list[Dim]](list)

    def alternative(position: int, step: Step, candidate: Candidate) -> Alternative:
        config, code, count = candidate.config, candidate.code, len(step.inputs + step.outputs)
        buffers, nbytes = step.buffers[:count], code.workspace_bytes
        if not on_entry.issuperset(symbols_in([nbytes])):
            buffers += (block,)
            asked[position].append(nbytes)
        elif nbytes != 0:
            buffers += (next((own for own in step.buffers[count:] if own not in blocks), shared),)
            slots.setdefault(buffers[-1], {0: None})[nbytes] = None
        number, sizes = len(defaults) + listed.index(candidate), tuple(map(plan.symbols.index, code.symbols))
        return Alternative(config.plugin, config.schedule.name, config.knobs, number, buffers, sizes, candidate.exact)

    def allocating(each: program.Instruction) -> list[program.Instruction]:
        if not isinstance(each, program.Launch) or each.step not in asked:
            return [each]
        return [program.Allocate(block, reduce(primitives.max, asked[each.step]), steps[each.step].sources), each]

    steps = tuple(
        evolve(step, alternatives=tuple(alternative(position, step, x) for x in candidates.get(step.kernel, ())))
        for position, step in enumerate(plan.steps)
    )
    if asked:
        slots |= {shared: slots.get(shared, {0: None}), block: {0: None}}
    grown = evolve(
        plan, slots=tuple(map(tuple, slots.values())), steps=steps, program=plan.program.transform(allocating)
    )
    return grown, [*defaults, *(each.code for each in listed)]
