"""The first stage: each kernel's candidates are built, checked and timed alone.

Alone, a kernel finds its weights in the cache, which it will not in a real run. So this only picks finalists.

The search takes one candidate after another. Several devices only run ahead of it, and leave it records to find. So it
goes the same way, over the same records, however many there are.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, TypeAlias

from hidet_core.build.backend import KernelCode
from hidet_core.ir.fusion import Fusion
from hidet_core.plugin.cores import usable_cores
from hidet_core.runtime.plan import Plan
from hidet_tuning.candidates import Candidate, Entrant, code_digest
from hidet_tuning.plans import alone, with_rivals
from hidet_tuning.pool import DoesNotCompile, WorkersLost
from hidet_tuning.samples import Probes, Sizes, bytes_at, evaluator, shape_at
from hidet_tuning.session import Lab
from hidet_tuning.trial import Result, Trial

_FINALISTS = 3
_WITHIN_REACH = 1.15  # of the default's time alone
_SECONDS_A_TIMING = 0.1
_FLOPS_A_BYTE = 4  # what a processor does while a byte arrives from memory, roughly

_Kind: TypeAlias = Literal["check", "time"]
_Ask: TypeAlias = Callable[[dict[str, Any], str, Callable[[], Trial | Result]], Result]


class Contest:
    """The search for one of a plan's kernels. `entrants` are the candidates that have proved right, and not slow."""

    def __init__(self, lab: Lab, plan: Plan, probes: Probes, kernel: int, fusion: Fusion, default: KernelCode) -> None:
        self.kernel, self.fusion = kernel, fusion
        self.entrants: list[Entrant] = []
        self._lab, self._probes, self._default = lab, probes, default
        self._steps = [step for step in plan.steps if step.kernel == kernel]
        self._plan = alone(plan, self._steps[0], default)
        self._default_digest = code_digest(default)
        self._seen = {self._default_digest}
        self._staged: dict[Entrant, tuple[str, int] | Result] = {}
        self._is_blocked = False

    def weight(self) -> int:
        """An estimate of its share of a run."""
        step = self._steps[0]
        return len(self._steps) * sum(
            evaluator(sizes)(step.flops) + _FLOPS_A_BYTE * bytes_at(step.inputs + step.outputs, sizes)
            for sizes in self._probes.timed
        )

    def finalists(self, probe: int) -> list[Entrant]:
        near = [entrant for entrant in self.entrants if entrant.ratios[probe] <= _WITHIN_REACH]
        return sorted(near, key=lambda entrant: entrant.ratios[probe])[:_FINALISTS]

    def search(self, candidates: Sequence[Candidate], deadline: float) -> Iterator[None]:
        """Try `candidates` until the lab has spent `deadline`, yielding after each."""
        lab = self._lab
        # Enough to keep the compilers busy, and few to lose if time runs out.
        size = max(8, 2 * usable_cores()) * max(1, lab.fleet.width)
        for start in range(0, len(candidates), size):
            if lab.spent >= deadline or self._is_blocked:
                return
            batch = [self._generate(candidate) for candidate in candidates[start : start + size]]
            has_run_ahead = False
            for position, entrant in enumerate(batch):
                rest = list(filter(None, batch[position:]))
                if lab.spent >= deadline or self._is_blocked:
                    self._seen -= {untried.digest for untried in rest}  # or a batch's size would bear on the search
                    return
                if entrant is not None:
                    has_run_ahead = has_run_ahead or self._run_ahead(rest, deadline)
                    if self._qualifies(entrant, rest):
                        self.entrants.append(entrant)
                yield

    def _generate(self, candidate: Candidate) -> Entrant | None:
        """None if that fails, or gives code that has been tried already."""
        task, target = self.fusion.task, self._lab.target
        try:
            function = candidate.found.record.implement(task, target, **candidate.knobs)
            entrant = Entrant(candidate, self._lab.backend.generate(self.fusion, function, target))
        except Exception as error:  # it costs only this candidate
            candidate.leave_out(task, f"it raised {type(error).__name__}: {error}")
            return None
        if entrant.digest in self._seen:
            return None
        self._seen.add(entrant.digest)
        return entrant

    def _run_ahead(self, batch: Sequence[Entrant], deadline: float) -> bool:
        """Share out the batch among the devices, but only if the search itself is about to measure."""
        lab = self._lab

        def is_new(entrant: Entrant) -> bool:
            return lab.known(self._subject(entrant, "time", self._probes.timed[0])) is None

        def scout(share: Sequence[Entrant]) -> Iterator[None]:
            for position, entrant in enumerate(share):
                outcomes = self._trials(entrant, share[position:], lambda *question: lab.record(*question).result)
                if any(result.obstacle for *_, result in outcomes):
                    return
                yield

        if (width := lab.fleet.width) < 2 or not is_new(batch[0]):
            return False
        new = list(filter(is_new, batch))
        lab.run_ahead([scout(new[first::width]) for first in range(min(width, len(new)))], deadline)
        return True

    def _trials(self, entrant: Entrant, batch: Sequence[Entrant], ask: _Ask) -> Iterator[tuple[_Kind, Sizes, Result]]:
        """They end when it has failed, or proved slow. If `entrant` must be compiled, so is the rest of its `batch`."""
        about, best = entrant.candidate.describe(self.fusion.task).removesuffix(","), math.inf
        stages: dict[_Kind, Sequence[Sizes]] = {"time": self._probes.timed, "check": self._probes.checked}
        for kind, probes in stages.items():
            for sizes in probes:
                prepare = partial(self._prepare, entrant, batch, kind, sizes)
                yield kind, sizes, (result := ask(self._subject(entrant, kind, sizes), about, prepare))
                if result.obstacle or result.fault:
                    return
                best = min(best, _ratio(result))
            if best > _WITHIN_REACH:
                return

    def _qualifies(self, entrant: Entrant, batch: Sequence[Entrant]) -> bool:
        for kind, sizes, result in self._trials(entrant, batch, self._lab.result):
            if result.obstacle:
                self._is_blocked = True
                message = f"the kernel {self._steps[0].name} is not tuned: {result.obstacle}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
                return False
            if result.fault:
                where = f", at the sizes {sizes}" if sizes else ""
                entrant.candidate.leave_out(self.fusion.task, result.fault + where)
                return False
            entrant.exact &= result.exact
            if kind == "time":
                entrant.ratios.append(_ratio(result))
        return min(entrant.ratios) <= _WITHIN_REACH

    def _subject(self, entrant: Entrant, kind: _Kind, sizes: Sizes) -> dict[str, Any]:
        step, value = self._steps[0], evaluator(sizes, self._lab.threads)
        return {
            "trial": kind,
            "code": [self._default_digest, entrant.digest],
            "tensors": [f"{spec.dtype}{list(shape_at(spec, sizes))}" for spec in step.inputs + step.outputs],
            "sizes": [value(symbol) for code in (self._default, entrant.code) for symbol in code.symbols],
        }

    def _prepare(self, entrant: Entrant, batch: Sequence[Entrant], kind: _Kind, sizes: Sizes) -> Trial | Result:
        if entrant not in self._staged:
            try:
                self._stage([each for each in batch if each not in self._staged])
            except WorkersLost:  # any of them may be the cause
                self._stage([entrant])
        if isinstance(staged := self._staged[entrant], Result):
            return staged
        (file, number), threads = staged, self._lab.threads
        return Trial(kind=kind, file=file, sizes=sizes, threads=threads, entrants=[[number]], seconds=_SECONDS_A_TIMING)

    def _stage(self, batch: Sequence[Entrant]) -> None:
        """One library for all, or failing that for each half, until the one that does not compile stands alone."""
        try:
            file = self._lab.stage(*with_rivals(self._plan, 0, [self._default], {0: batch}))
            self._staged |= {entrant: (file, number) for number, entrant in enumerate(batch, 1)}
        except DoesNotCompile as error:
            if len(batch) > 1:
                self._stage(batch[: len(batch) // 2])
                self._stage(batch[len(batch) // 2 :])
            else:
                self._lab.fleet.compile([self._default])  # raises if it is the toolchain's
                self._staged[batch[0]] = Result(fault=f"it does not compile: {error}")


def _ratio(result: Result) -> float:
    return result.seconds / result.default_seconds if result.default_seconds else 1.0
