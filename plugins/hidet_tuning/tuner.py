"""Tuning a built graph, from top to bottom."""

import math
from collections.abc import Mapping, Sequence

from attrs import evolve

from hidet_core.build.backend import Backend, KernelCode
from hidet_core.build.progress import progress
from hidet_core.ir.fusion import Fusion
from hidet_core.ir.target import Target
from hidet_core.runtime.plan import bucket_of
from hidet_core.runtime.variant import Variant
from hidet_core.tensor.device import Device
from hidet_tuning.candidates import Entrant, list_candidates
from hidet_tuning.graph_search import Final
from hidet_tuning.kernel_search import Contest
from hidet_tuning.plans import Field, with_rivals
from hidet_tuning.samples import Sizes, find_probes
from hidet_tuning.session import Lab, open_lab
from hidet_tuning.settings import Search

# What space 1 may spend on a kernel. A batch or a hang may overrun it, and the kernel has its part in the final.
_SECONDS_A_KERNEL = 35.0
_FINAL_SHARE, _SECONDS_A_RACE = 0.2, 15.0


def _shortlist(lab: Lab, contests: Sequence[Contest], space: int, budget: float) -> None:
    """Space 1 for every kernel, the heaviest first; and then what space 2 adds."""
    ranked = sorted(contests, key=Contest.weight, reverse=True)
    lists = {contest: list_candidates(contest.fusion, lab.target, space) for contest in ranked}
    total = sum(len(level) for levels in lists.values() for level in levels)
    with progress("tuning", total, "candidates") as advance:
        passed = shown = 0
        for level in range(space):
            for contest, levels in lists.items():
                deadline = min(budget, lab.spent + _SECONDS_A_KERNEL) if level == 0 else budget
                for done, _ in enumerate(contest.search(levels[level], deadline), passed + 1):
                    # The bar follows whichever will end the search, so that its time left is right.
                    reached = max(done, int(total * min(1, lab.spent / budget)))
                    advance(reached - shown)
                    shown = reached
                passed += len(levels[level])


def _install(
    lab: Lab,
    variant: Variant,
    defaults: Sequence[KernelCode],
    finalists: Field,
    outcomes: Sequence[tuple[Sizes, Mapping[int, Entrant]]],
) -> Variant:
    """With fixed sizes the winners become the steps. With free ones they become rivals, and fill the table."""
    is_dynamic = bool(variant.plan.signature.symbols)
    field: dict[int, list[Entrant]] = {}
    for kernel, entrants in finalists.items():
        if won := [winners[kernel] for _, winners in outcomes if kernel in winners]:
            # Other buckets can use only exact rivals, so those are kept though they have won nowhere yet.
            field[kernel] = list(dict.fromkeys(won + [x for x in entrants if x.exact and is_dynamic]))
    if not field:
        return variant
    plan, kernels = with_rivals(variant.plan, len(variant.weight_specs), defaults, field)
    table = {
        bucket_of(sizes.values()): tuple(
            field[step.kernel].index(winners[step.kernel]) + 1 if step.kernel in winners else 0 for step in plan.steps
        )
        for sizes, winners in outcomes
    }
    plan = evolve(plan, table=table) if is_dynamic else plan.choose(table[()])
    return evolve(variant, plan=plan, code=lab.backend.compile(kernels, lab.target, lambda done: None))


def tune(
    variant: Variant,
    kernels: Sequence[tuple[Fusion, KernelCode]],
    backend: Backend,
    target: Target,
    device: Device,
    search: Search,
) -> Variant:
    """A variant that is faster, or else the same one. `kernels` are those of its library, and what each computes."""
    plan, defaults = variant.plan, [code for _, code in kernels]
    probes = find_probes(plan, search.typical_sizes)
    budget = search.budget or math.inf
    with open_lab(backend, target, device, search) as lab:
        numbers = dict.fromkeys(step.kernel for step in plan.steps if step.call is None)
        contests = [Contest(lab, plan, probes, number, *kernels[number]) for number in numbers]
        _shortlist(lab, contests, search.space, (1 - _FINAL_SHARE) * budget)

        seconds = min(_SECONDS_A_RACE, _FINAL_SHARE * budget / 2 / len(probes.timed))  # the other half compiles it
        final = Final(lab, variant, defaults, contests, probes.timed, seconds)
        outcomes = list(zip(probes.timed, final.winners(), strict=True))
        sound = {x.kernel: [y for y in final.field[x.kernel] if y in x.entrants] for x in contests}
        return _install(lab, variant, defaults, sound, outcomes)
