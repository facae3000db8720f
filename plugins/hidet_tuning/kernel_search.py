"""Stage 1: each kernel's candidates are compiled, checked and timed alone.

Alone, a kernel finds its weights in the cache, which it will not in a real run. So this stage only makes a shortlist.

The search takes one candidate after another. With several devices, speculative jobs measure ahead of it and leave it
records to find. So it takes the same path, over the same records, however many devices there are.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal, TypeAlias

from attrs import evolve

from hidet_core import BuildError, KernelCode, TensorSpec, usable_cores
from hidet_core.ir import Fusion, uint8
from hidet_core.runtime import Plan, Signature, Step
from hidet_tuning.candidates import Candidate, Config, code_digest, with_candidates
from hidet_tuning.inputs import bytes_at, evaluator, shape_at
from hidet_tuning.samples import Sample
from hidet_tuning.session import Prepare, Session, Subject
from hidet_tuning.trial import Result, Sizes, Trial

_SHORTLIST = 3
_WITHIN_REACH = 1.15  # of the default's time alone
_SECONDS_A_TIMING = 0.1
_FLOPS_A_BYTE = 4  # roughly what a processor computes while a byte arrives from memory

_Kind: TypeAlias = Literal["check", "time"]


def _alone(plan: Plan, step: Step, code: KernelCode) -> Plan:
    """A plan of just one of `plan`'s steps, as kernel 0. Its inputs are:

    an empty tensor whose shape gives each symbol its value  |  the step's inputs  |  memory for its outputs
    """
    carrier = TensorSpec("sizes", uint8, (0, *plan.symbols[1:]))
    signature = Signature((carrier, *step.inputs, *step.outputs), step.outputs)
    slots = ((code.workspace_bytes,),) if code.workspace_bytes != 0 else ()
    first, count = len(signature.inputs), len(step.outputs)
    buffers = (*range(1, first - count), *range(first, first + count + len(slots)))
    donated = {position: first - count + position for position in range(count)}
    return Plan(signature, slots, (evolve(step, kernel=0, buffers=buffers),), donated)


class KernelSearch:
    """The search for one of a plan's kernels. `candidates` are those that have proved right, and not slow."""

    def __init__(
        self, session: Session, plan: Plan, samples: Sequence[Sample], kernel: int, fusion: Fusion, default: KernelCode
    ) -> None:
        self.kernel, self.fusion, self.candidates = kernel, fusion, list[Candidate]()
        self._session, self._samples, self._default = session, samples, default
        self._step = next(step for step in plan.steps if step.kernel == kernel)
        self._plan, self._default_digest = _alone(plan, self._step, default), code_digest(default)
        self._seen, self._is_skipped = {self._default_digest}, False
        self._compiled: dict[Candidate, tuple[str, int] | Result] = {}
        self._unused = {symbol.name: 0 for symbol in plan.symbols[1:]}
        # By the position of the sample.
        self._timed = {i: each.kernel_sizes[kernel][0] for i, each in enumerate(samples) if each.times(kernel)}
        everywhere = [sizes for each in samples for sizes in each.kernel_sizes.get(kernel, ())]
        others = {tuple(sizes.items()): sizes for sizes in everywhere if sizes not in self._timed.values()}
        self._checked = list(others.values())

    def work(self) -> int:
        """An estimate of its share of a run."""
        specs = self._step.inputs + self._step.outputs
        return sum(
            self._samples[i].launches[self.kernel]
            * (evaluator(sizes)(self._step.flops) + _FLOPS_A_BYTE * bytes_at(specs, sizes))
            for i, sizes in self._timed.items()
        )

    def shortlist(self, sample: int) -> list[Candidate]:
        near = [each for each in self.candidates if each.ratios.get(sample, math.inf) <= _WITHIN_REACH]
        return sorted(near, key=lambda each: each.ratios[sample])[:_SHORTLIST]

    def search(self, configs: Sequence[Config], deadline: float) -> Iterator[None]:
        """Try `configs` until the session has spent `deadline`, yielding after each."""
        session = self._session
        # A batch is enough to keep the compilers busy, and little to lose if time runs out.
        size = max(8, 2 * usable_cores()) * max(1, session.pool.width)
        for start in range(0, len(configs), size):
            if session.spent >= deadline or self._is_skipped:
                return
            batch, has_speculated = list(map(self._generate, configs[start : start + size])), False
            for position, candidate in enumerate(batch):
                rest = list(filter(None, batch[position:]))
                if session.spent >= deadline or self._is_skipped:
                    self._seen -= {untried.digest for untried in rest}  # or the batch size would bear on the search
                    return
                if candidate is not None:
                    has_speculated = has_speculated or self._speculate(rest, deadline)
                    if self._qualifies(rest):
                        self.candidates.append(candidate)
                yield

    def _generate(self, config: Config) -> Candidate | None:
        """None if that fails, or gives code that has been tried already."""
        target = self._session.target
        try:
            function = config.schedule.implement(config.task, target, **config.knobs)
            candidate = Candidate(config, self._session.backend.generate(self.fusion, function, target))
        except Exception as error:  # it costs only this candidate
            config.reject(f"it raised {type(error).__name__}: {error}")
            return None
        if candidate.digest in self._seen:
            return None
        self._seen.add(candidate.digest)
        return candidate

    def _speculate(self, batch: Sequence[Candidate], deadline: float) -> bool:
        """Share the batch out among the devices, but only if the search itself is about to measure."""
        session, first_sizes = self._session, next(iter(self._timed.values()))

        def is_new(candidate: Candidate) -> bool:
            return session.known(self._subject(candidate, "time", first_sizes)) is None

        def job(share: Sequence[Candidate]) -> Iterator[None]:
            for position in range(len(share)):
                trials = self._trials(share[position:], lambda *question: session.record(*question).result)
                if any(result.skip_reason for *_, result in trials):
                    return
                yield

        if (width := session.pool.width) < 2 or not is_new(batch[0]):
            return False
        new = list(filter(is_new, batch))
        session.speculate([job(new[first::width]) for first in range(min(width, len(new)))], deadline)
        return True

    def _trials(
        self, batch: Sequence[Candidate], ask: Callable[[Subject, str, Prepare], Result]
    ) -> Iterator[tuple[Sizes, Result]]:
        """The timings and then the checks of `batch[0]`, until it fails or has proved slow."""
        candidate, best = batch[0], math.inf
        stages: dict[_Kind, list[Sizes]] = {"time": list(self._timed.values()), "check": self._checked}
        for kind, all_sizes in stages.items():
            for sizes in all_sizes:
                prepare = partial(self._prepare, batch, kind, sizes)
                yield sizes, (result := ask(self._subject(candidate, kind, sizes), str(candidate.config), prepare))
                if result.skip_reason or result.fault:
                    return
                best = min(best, _ratio(result))
            if best > _WITHIN_REACH:
                return

    def _qualifies(self, batch: Sequence[Candidate]) -> bool:
        candidate, ratios = batch[0], []
        for sizes, result in self._trials(batch, self._session.result):
            if result.skip_reason:
                self._is_skipped = True
                message = f"the kernel {self._step.name} is not tuned: {result.skip_reason}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
                return False
            if result.fault:
                candidate.config.reject(result.fault + (f", at the sizes {sizes}" if sizes else ""))
                return False
            candidate.exact &= result.exact
            ratios.append(_ratio(result))
        candidate.ratios = dict(zip(self._timed, ratios, strict=False))
        return min(candidate.ratios.values()) <= _WITHIN_REACH

    def _subject(self, candidate: Candidate, kind: _Kind, sizes: Sizes) -> Subject:
        value = evaluator(self._unused | sizes, self._session.threads)
        return {
            "trial": kind,
            "code": [self._default_digest, candidate.digest],
            "tensors": [f"{x.dtype}{list(shape_at(x, sizes))}" for x in self._step.inputs + self._step.outputs],
            "sizes": [value(symbol) for code in (self._default, candidate.code) for symbol in code.symbols],
        }

    def _prepare(self, batch: Sequence[Candidate], kind: _Kind, sizes: Sizes) -> Trial | Result:
        """If `batch[0]` must be compiled, so is the rest of the batch."""
        if batch[0] not in self._compiled:
            try:
                self._compile([each for each in batch if each not in self._compiled])
            except ConnectionError:  # any of them may be the cause
                self._compile(batch[:1])
        if isinstance(compiled := self._compiled[batch[0]], Result):
            return compiled
        file, choice = compiled
        return Trial(
            kind=kind,
            files=[file],
            sizes=self._unused | sizes,
            threads=self._session.threads,
            candidates=[[choice]],
            seconds=_SECONDS_A_TIMING,
        )

    def _compile(self, batch: Sequence[Candidate]) -> None:
        """One library for all, or failing that for each half, until the one that does not compile stands alone."""
        file = self._session.compile(*with_candidates(self._plan, 0, [self._default], {0: batch}))
        if isinstance(file, str):
            self._compiled |= {candidate: (file, choice) for choice, candidate in enumerate(batch, 1)}
        elif len(batch) > 1:
            self._compile(batch[: len(batch) // 2])
            self._compile(batch[len(batch) // 2 :])
        elif isinstance(error := self._session.pool.compile([self._default]), str):  # the toolchain is at fault
            raise BuildError(error)
        else:
            self._compiled[batch[0]] = file


def _ratio(result: Result) -> float:
    return result.seconds / result.default_seconds if result.default_seconds else 1.0
