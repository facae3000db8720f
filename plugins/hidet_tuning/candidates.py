"""What may run a fused kernel besides its default."""

import itertools
import math
import warnings
from collections.abc import Mapping

from attrs import Factory, define, field, frozen

from hidet_core.build.backend import KernelCode
from hidet_core.build.schedule import Schedule, describe, find_schedules
from hidet_core.errors import PluginError, PluginWarning, blame
from hidet_core.ir.fusion import Fusion
from hidet_core.ir.target import Target
from hidet_core.ir.task import Task
from hidet_core.plugin.registry import Contribution
from hidet_core.runtime.plan import Knobs
from hidet_tuning.records import digest


@frozen
class Candidate:
    """A schedule, and keyword arguments for its `implement`."""

    found: Contribution[Schedule]
    knobs: Knobs

    def describe(self, task: Task) -> str:
        setting = ", ".join(f"{name}={value!r}" for name, value in self.knobs.items())
        return describe(self.found, task) + (f" with {setting}," if setting else "")

    def leave_out(self, task: Task, reason: str) -> None:
        warnings.warn(f"{self.describe(task)} is left out of tuning: {reason}", PluginWarning, stacklevel=1)


@define(eq=False)
class Entrant:
    """A candidate with its code. `ratios` is its time alone over the default's, at each timed probe."""

    candidate: Candidate
    code: KernelCode
    digest: str = field(init=False, default=Factory(lambda self: code_digest(self.code), takes_self=True))
    ratios: list[float] = Factory(list)
    exact: bool = True


def code_digest(code: KernelCode) -> str:
    return digest(repr(code))


def _is_knob(name: object, value: object) -> bool:
    plain = type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value))
    return isinstance(name, str) and plain


def _settings(found: Contribution[Schedule], task: Task, target: Target, space: int) -> list[Candidate]:
    with blame(describe(found, task)):
        listed = list(found.record.candidates(task, target, space))
    for knobs in listed:
        if not isinstance(knobs, Mapping) or not all(itertools.starmap(_is_knob, knobs.items())):
            raise PluginError(
                f"{describe(found, task)} offers the candidate {knobs!r}; "
                "expected a dict of Python numbers, booleans and strings by name"
            )
    return [Candidate(found, dict(knobs)) for knobs in [{}, *listed]]


def _takes_prologues(found: Contribution[Schedule], fusion: Fusion) -> bool:
    with blame(describe(found, fusion.task)):
        accepted = found.record.prologues(fusion.task)
    return all(position in accepted for position, x in enumerate(fusion.task.inputs) if x in fusion.prologues)


def list_candidates(fusion: Fusion, target: Target, space: int) -> list[list[Candidate]]:
    """Those that each search space from 1 to `space` adds. Schedules take turns, so a time limit shuts none out."""
    task = fusion.task
    default, *others = find_schedules(task, target)
    schedules = [default, *(x for x in others if x.record.task is not Task and _takes_prologues(x, fusion))]
    seen, levels = [Candidate(default, {})], []
    for level in range(1, space + 1):
        before = len(seen)
        for turn in itertools.zip_longest(*(_settings(found, task, target, level) for found in schedules)):
            seen += [candidate for candidate in turn if candidate is not None and candidate not in seen]
        levels.append(seen[before:])
    return levels
