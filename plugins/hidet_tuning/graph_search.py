"""The second stage: the finalists race the defaults in place, in the whole plan."""

import warnings
from collections.abc import Sequence
from functools import cached_property

from hidet_core.build.backend import KernelCode
from hidet_core.runtime.encoding import Encoder
from hidet_core.runtime.variant import Variant
from hidet_tuning.candidates import Entrant, code_digest
from hidet_tuning.kernel_search import Contest
from hidet_tuning.plans import Field, with_rivals
from hidet_tuning.records import digest
from hidet_tuning.samples import Sizes
from hidet_tuning.session import Lab
from hidet_tuning.trial import Result, Trial


class Final:
    """One library holds the finalists of all the probes. A race takes about `seconds`."""

    def __init__(
        self,
        lab: Lab,
        variant: Variant,
        defaults: Sequence[KernelCode],
        contests: Sequence[Contest],
        probes: Sequence[Sizes],
        seconds: float,
    ) -> None:
        self._lab, self._variant, self._contests, self._probes, self._seconds = lab, variant, contests, probes, seconds
        self.field = {
            contest.kernel: list(dict.fromkeys(x for probe in range(len(probes)) for x in contest.finalists(probe)))
            for contest in contests
        }
        self._plan, self._kernels = with_rivals(variant.plan, len(variant.weight_specs), defaults, self.field)
        encoder = Encoder()
        self._digest = digest([encoder.plan(self._plan), encoder.expressions, list(map(code_digest, self._kernels))])

    def winners(self) -> list[dict[int, Entrant]]:
        """At each probe, the entrant that should replace each default kernel, where there is one."""
        everywhere = [self._winners(probe, sizes) for probe, sizes in enumerate(self._probes)]
        # One that has failed at a later probe is no longer in its contest.
        sound = {entrant for contest in self._contests for entrant in contest.entrants}
        return [winners if sound.issuperset(winners.values()) else {} for winners in everywhere]

    def _winners(self, probe: int, sizes: Sizes) -> dict[int, Entrant]:
        def finalists() -> Field:
            return {c.kernel: [x for x in c.finalists(probe) if x in self.field[c.kernel]] for c in self._contests}

        if (result := self._race(finalists(), sizes)).fault:
            self._find_culprits(finalists(), sizes)
            result = self._race(finalists(), sizes)
        if result.choices is None:
            reason = result.obstacle or f"with its finalists together, {result.fault}"
            where = f" at the sizes {sizes}" if sizes else ""
            warnings.warn(f"the graph is not tuned{where}: {reason}", RuntimeWarning, stacklevel=1)
            return {}
        chosen = zip(self._plan.steps, result.choices, strict=True)
        return {step.kernel: self.field[step.kernel][choice - 1] for step, choice in chosen if choice}

    def _find_culprits(self, finalists: Field, sizes: Sizes) -> None:
        for contest in self._contests:
            for entrant in finalists[contest.kernel]:
                if fault := self._race({contest.kernel: [entrant]}, sizes, seconds=0).fault:
                    entrant.candidate.leave_out(contest.fusion.task, f"{fault}, in the whole graph")
                    contest.entrants.remove(entrant)

    def _race(self, finalists: Field, sizes: Sizes, seconds: float | None = None) -> Result:
        entrants = [
            [self.field[step.kernel].index(entrant) + 1 for entrant in finalists.get(step.kernel, ())]
            for step in self._plan.steps
        ]
        if not any(entrants):
            return Result(choices=list(self._plan.defaults))

        def prepare() -> Trial:
            return Trial(
                kind="race",
                file=self._file,
                sizes=sizes,
                threads=self._lab.threads,
                entrants=entrants,
                seconds=self._seconds if seconds is None else seconds,
            )

        subject = {"trial": "race", "plan": self._digest, "entrants": digest(entrants), "sizes": sizes}
        return self._lab.result(subject, f"a graph of {len(entrants)} steps", prepare)

    @cached_property
    def _file(self) -> str:
        return self._lab.stage(self._plan, self._kernels, self._lab.with_weights(self._variant).weights or ())
