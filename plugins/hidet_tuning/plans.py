"""Plans in which steps carry candidates as their rivals."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from attrs import evolve

from hidet_core.build.backend import KernelCode
from hidet_core.ir.dtypes import uint8
from hidet_core.runtime.plan import Alternative, Plan, Step
from hidet_core.runtime.signature import Signature, TensorSpec
from hidet_tuning.candidates import Entrant

# The entrants of each default kernel, by its number.
Field: TypeAlias = Mapping[int, Sequence[Entrant]]


def with_rivals(
    plan: Plan, weights: int, defaults: Sequence[KernelCode], field: Field
) -> tuple[Plan, list[KernelCode]]:
    """The plan, which takes so many `weights`, and the kernels of its library: the `defaults` and then the rest.

    A rival borrows its step's scratch memory, whose slot grows to suit. Where a step has none, a last slot serves.
    """
    entrants = [entrant for own in field.values() for entrant in own]
    numbers = {entrant: number for number, entrant in enumerate(entrants, len(defaults))}
    first_slot = len(plan.signature.inputs) + len(plan.signature.outputs) + weights
    slots = {first_slot + i: dict.fromkeys(slot) for i, slot in enumerate(plan.slots)}
    positions = {symbol: i for i, symbol in enumerate(plan.symbols)}

    def rival(step: Step, entrant: Entrant) -> Alternative:
        count, code, found = len(step.inputs) + len(step.outputs), entrant.code, entrant.candidate.found
        buffers = step.buffers[:count]
        if code.workspace_bytes != 0:
            buffers += step.buffers[count:] or (first_slot + len(plan.slots),)
            slots.setdefault(buffers[-1], {})[code.workspace_bytes] = None
        sizes = tuple(positions[symbol] for symbol in code.symbols)
        knobs = entrant.candidate.knobs
        return Alternative(found.plugin, found.record.name, knobs, numbers[entrant], buffers, sizes, entrant.exact)

    steps = tuple(
        evolve(step, alternatives=tuple(rival(step, x) for x in field.get(step.kernel, ()))) for step in plan.steps
    )
    grown = evolve(plan, slots=tuple(map(tuple, slots.values())), steps=steps)
    return grown, [*defaults, *(entrant.code for entrant in entrants)]


def alone(plan: Plan, step: Step, code: KernelCode) -> Plan:
    """A plan of just one of `plan`'s steps, as kernel 0. Its inputs are:

    an empty tensor whose shape gives each symbol its value  |  the step's inputs  |  memory for its outputs
    """
    sizes = TensorSpec("sizes", uint8, (0, *plan.signature.symbols))
    signature = Signature((sizes, *step.inputs, *step.outputs), step.outputs)
    slots = ((code.workspace_bytes,),) if code.workspace_bytes != 0 else ()
    first, count = len(signature.inputs), len(step.outputs)
    buffers = (*range(1, first - count), *range(first, first + count + len(slots)))
    donated = {position: first - count + position for position in range(count)}
    return Plan(signature, slots, (evolve(step, kernel=0, buffers=buffers),), donated)
