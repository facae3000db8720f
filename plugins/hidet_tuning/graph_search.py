"""Stage 2: the shortlisted candidates are timed against the defaults inside the whole plan, and the winners stay."""

import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property

from attrs import evolve

from hidet_core import DefaultBuild
from hidet_core.runtime import Variant, bucket_of
from hidet_tuning.candidates import Candidate, code_digest, with_candidates
from hidet_tuning.kernel_search import KernelSearch
from hidet_tuning.records import digest
from hidet_tuning.samples import Sample
from hidet_tuning.session import Session, plan_digest
from hidet_tuning.trial import Result, Trial


class GraphSearch:
    """One library holds the shortlists of all the timed `samples`. Timing at each takes about `seconds`."""

    def __init__(
        self,
        session: Session,
        built: DefaultBuild,
        searches: Sequence[KernelSearch],
        samples: Sequence[Sample],
        seconds: float,
    ) -> None:
        self._session, self._variant, self._samples, self._seconds = session, built.variant, samples, seconds
        self._defaults, self._searches = [code for _, code in built.kernels], {x.kernel: x for x in searches}
        # By kernel, in the order of the steps' alternatives.
        self._listed = {
            search.kernel: list(dict.fromkeys(x for i in range(len(samples)) for x in search.shortlist(i)))
            for search in searches
        }
        self._weights = len(self._variant.weight_specs)
        self._plan, self._kernels = with_candidates(self._variant.plan, self._weights, self._defaults, self._listed)
        self._digest = plan_digest(self._plan, list(map(code_digest, self._kernels)))

    def best_variant(self) -> Variant:
        """With fixed sizes the winners replace the steps. With free ones they are alternatives, and fill the table."""
        outcomes = [self._winners(position, sample) for position, sample in enumerate(self._samples)]
        # A candidate that failed at a later sample has left its search.
        sound = {candidate for search in self._searches.values() for candidate in search.candidates}
        outcomes = [winners if sound.issuperset(winners.values()) else {} for winners in outcomes]
        is_dynamic, kept = bool(self._plan.signature.symbols), {}
        for kernel, listed in self._listed.items():
            if won := [winners[kernel] for winners in outcomes if kernel in winners]:
                # Other buckets may use only exact alternatives, so those stay though they have won nowhere yet.
                kept[kernel] = list(dict.fromkeys(won + [x for x in listed if x in sound and x.exact and is_dynamic]))
        if not kept:
            return self._variant
        plan, kernels = with_candidates(self._variant.plan, self._weights, self._defaults, kept)
        table = {
            bucket_of(sample.sizes.values()): tuple(
                kept[step.kernel].index(winners[step.kernel]) + 1 if step.kernel in winners else 0
                for step in plan.steps
            )
            for sample, winners in zip(self._samples, outcomes, strict=True)
        }
        plan = evolve(plan, table=table) if is_dynamic else plan.choose(table[()])
        library = self._session.backend.compile(kernels, self._session.target, lambda done: None)
        return evolve(self._variant, plan=plan, code=library)

    def _winners(self, position: int, sample: Sample) -> dict[int, Candidate]:
        """The candidate that should replace each default kernel at this sample, where there is one."""

        def shortlists() -> dict[int, list[Candidate]]:
            return {k: [x for x in s.shortlist(position) if x in self._listed[k]] for k, s in self._searches.items()}

        if (result := self._select(shortlists(), sample, self._seconds)).fault:
            for kernel, candidates in shortlists().items():  # find the culprits, one by one
                for candidate in candidates:
                    if fault := self._select({kernel: [candidate]}, sample, 0).fault:
                        candidate.config.reject(f"{fault}, in the whole graph")
                        self._searches[kernel].candidates.remove(candidate)
            result = self._select(shortlists(), sample, self._seconds)
        if result.choices is None:
            reason = result.skip_reason or f"with its candidates together, {result.fault}"
            where = f" at the sizes {sample.sizes}" if sample.sizes else ""
            warnings.warn(f"the graph is not tuned{where}: {reason}", RuntimeWarning, stacklevel=1)
            return {}
        chosen = zip(self._plan.steps, result.choices, strict=True)
        return {step.kernel: self._listed[step.kernel][choice - 1] for step, choice in chosen if choice}

    def _select(self, shortlists: Mapping[int, Sequence[Candidate]], sample: Sample, seconds: float) -> Result:
        candidates = [
            [self._listed[step.kernel].index(candidate) + 1 for candidate in shortlists.get(step.kernel, ())]
            for step in self._plan.steps
        ]
        if not any(candidates):
            return Result(choices=list(self._plan.defaults))

        def prepare() -> Trial | Result:
            if isinstance(file := self._file, Result):
                return file
            return evolve(sample.trial("select", [file], self._session), candidates=candidates, seconds=seconds)

        # The records' names for this trial and for its candidates are part of their format.
        subject = {"trial": "race", "plan": self._digest, "entrants": digest(candidates), "sizes": sample.sizes}
        return self._session.result(subject, f"a graph of {len(candidates)} steps", prepare)

    @cached_property
    def _file(self) -> str | Result:
        return self._session.compile(self._plan, self._kernels, self._variant)
