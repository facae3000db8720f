"""The first stage: each kernel's candidates are built, checked and timed alone.

Alone, a kernel finds its weights in the cache, which it will not in a real run. So this only picks finalists.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import Literal

from hidet_core.build.backend import KernelCode
from hidet_core.build.tuning.candidates import Candidate, Entrant, code_digest
from hidet_core.build.tuning.lab import Lab
from hidet_core.build.tuning.probes import Probes, Sizes, bytes_at, evaluator, shape_at
from hidet_core.build.tuning.staging import alone, with_rivals
from hidet_core.build.tuning.trial import Result, Trial
from hidet_core.errors import BuildError
from hidet_core.ir.fusion import Fusion
from hidet_core.plugin.cores import usable_cores
from hidet_core.runtime.plan import Plan

_FINALISTS = 3
_WITHIN_REACH = 1.15  # of the default's time alone
_SECONDS_A_TIMING = 0.1
_FLOPS_A_BYTE = 4  # what a processor does while a byte arrives from memory, roughly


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
        size = max(8, 2 * usable_cores())  # enough to keep the compilers busy, and few to lose if time runs out
        for start in range(0, len(candidates), size):
            if self._lab.spent >= deadline or self._is_blocked:
                return
            batch = [self._generate(candidate) for candidate in candidates[start : start + size]]
            for position, entrant in enumerate(batch):
                if self._lab.spent >= deadline or self._is_blocked:
                    return
                if entrant is not None and self._qualifies(entrant, list(filter(None, batch[position:]))):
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

    def _qualifies(self, entrant: Entrant, batch: Sequence[Entrant]) -> bool:
        for sizes in self._probes.timed:
            if (result := self._try(entrant, batch, "time", sizes)) is None:
                return False
            entrant.ratios.append(result.seconds / result.default_seconds if result.default_seconds else 1.0)
        if min(entrant.ratios) > _WITHIN_REACH:
            return False
        return all(self._try(entrant, batch, "check", sizes) for sizes in self._probes.checked)

    def _try(
        self, entrant: Entrant, batch: Sequence[Entrant], kind: Literal["check", "time"], sizes: Sizes
    ) -> Result | None:
        """The result, if it is a good one. If `entrant` must be compiled, so is the rest of its `batch`."""
        lab, task, step = self._lab, self.fusion.task, self._steps[0]

        def prepare() -> Trial | Result:
            if entrant not in self._staged:
                self._stage(batch)
            if isinstance(staged := self._staged[entrant], Result):
                return staged
            return Trial(
                kind=kind,
                file=staged[0],
                sizes=sizes,
                threads=lab.threads,
                entrants=[[staged[1]]],
                seconds=_SECONDS_A_TIMING,
            )

        value = evaluator(sizes, lab.threads)
        subject = {
            "trial": kind,
            "code": [self._default_digest, entrant.digest],
            "tensors": [f"{spec.dtype}{list(shape_at(spec, sizes))}" for spec in step.inputs + step.outputs],
            "sizes": [value(symbol) for code in (self._default, entrant.code) for symbol in code.symbols],
        }
        result = lab.result(subject, entrant.candidate.describe(task).removesuffix(","), prepare)
        if result.obstacle:
            self._is_blocked = True
            warnings.warn(f"the kernel {step.name} is not tuned: {result.obstacle}", RuntimeWarning, stacklevel=1)
        elif result.fault:
            entrant.candidate.leave_out(task, result.fault + (f", at the sizes {sizes}" if sizes else ""))
        else:
            entrant.exact &= result.exact
            return result
        return None

    def _stage(self, batch: Sequence[Entrant]) -> None:
        """One library for all, or failing that for each half, until the one that does not compile stands alone."""
        try:
            file = self._lab.stage(*with_rivals(self._plan, 0, [self._default], {0: batch}))
            self._staged |= {entrant: (file, number) for number, entrant in enumerate(batch, 1)}
        except BuildError as error:
            if len(batch) > 1:
                self._stage(batch[: len(batch) // 2])
                self._stage(batch[len(batch) // 2 :])
            elif isinstance(error.__cause__, OSError):  # the disk's fault
                raise
            else:
                self._lab.compile([self._default])  # raises if it is the toolchain's
                self._staged[batch[0]] = Result(fault=f"it does not compile: {error}")
