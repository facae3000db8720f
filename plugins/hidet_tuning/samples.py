"""Samples: the input sizes at which candidates are timed and checked, and what a run of the plan does at each."""

import hashlib
import itertools
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from numbers import Integral
from typing import Literal

from attrs import evolve, frozen

from hidet_core import FlowGraph, HidetTypeError, HidetValueError, known_values, suggest
from hidet_core.ir import Const, Symbol, boolean
from hidet_core.runtime import Plan, Signature, Variant, bucket_of
from hidet_tuning.inputs import bytes_at, evaluator, input_ranges, shape_at
from hidet_tuning.session import Session, plan_digest
from hidet_tuning.trial import Ranges, Result, Sizes, Trial

# Each is a batch size and a size for the other symbols. No tile divides those that are only checked.
_TIMED = ((1, 128), (1, 16), (1, 1))
_CHECKED = ((2, 3), (3, 37), (1, 389))
_LARGEST_SIZE = 1024
_MOST_FLOPS, _MOST_BYTES = 5e10, 1 << 30


@frozen
class Sample:
    """A run at the input `sizes`, on random inputs from `ranges`; with none, on any that are valid.

    It `launches` each kernel so many times, at `kernel_sizes`, the largest first. Candidates must be right at all of
    those, and are timed at the first if the sample `is_timed`.
    """

    sizes: Sizes
    is_timed: bool
    ranges: list[Ranges]
    launches: Mapping[int, int]
    kernel_sizes: Mapping[int, list[Sizes]]

    def times(self, kernel: int) -> bool:
        return self.is_timed and kernel in self.kernel_sizes

    def trial(self, kind: Literal["select", "compare"], files: list[str], session: Session) -> Trial:
        return Trial(kind=kind, files=files, sizes=self.sizes, threads=session.threads, ranges=self.ranges)


def _check(signature: Signature, sizes: Sizes) -> None:
    shapes = [shape_at(spec, sizes) for spec in signature.inputs]
    if any(size < 0 for shape in shapes for size in shape):
        raise HidetValueError("an input would have a negative size")
    signature.bind(shapes)


def _guesses(signature: Signature, batch: int, size: int) -> Iterator[Sizes]:
    """The wanted sizes; then ever further from them, moving all together and each alone."""
    names = [symbol.name for symbol in signature.symbols]
    leading = {spec.shape[0].name for spec in signature.inputs if spec.shape and isinstance(spec.shape[0], Symbol)}
    batches = leading if len(leading) < len(names) else set()
    wanted = {name: batch if name in batches else size for name in names}
    movers = dict.fromkeys([tuple(name for name in names if name not in batches), tuple(names), *zip(names)])
    for value, moving in itertools.product(sorted(range(1, _LARGEST_SIZE + 1), key=lambda v: abs(v - size)), movers):
        yield wanted | dict.fromkeys(moving, value)


def _nearest(signature: Signature, batch: int, size: int) -> Sizes | None:
    for sizes in _guesses(signature, batch, size):
        try:
            _check(signature, sizes)
        except HidetValueError:
            continue
        return sizes
    return None


def _inner_sizes_as_batch(signature: Signature, sizes: Sizes) -> Sizes | None:
    """A second guess, if there is one: a free size on no input's last axis is a batch size, as in an RNN's state."""
    last = {str(spec.shape[-1]) for spec in signature.inputs if spec.shape}
    other = {name: size if name in last else min(sizes.values()) for name, size in sizes.items()}
    with suppress(HidetValueError):
        _check(signature, other)
        return None if other == sizes else other
    return None


def _is_affordable(plan: Plan, sizes: Sizes) -> bool:
    """A data-dependent dim counts as 1."""
    sizes = {symbol.name: 1 for symbol in plan.program.symbols} | sizes
    value, signature = evaluator(sizes), plan.signature
    nbytes = bytes_at(signature.inputs + signature.outputs, sizes) + sum(max(map(value, slot)) for slot in plan.slots)
    return nbytes <= _MOST_BYTES and sum(value(step.flops) for step in plan.steps) <= _MOST_FLOPS


def _automatic(plan: Plan, wanted: Sequence[tuple[int, int]]) -> list[Sizes]:
    """Those that are quick to run, or failing that the smallest."""
    found = [sizes for pair in wanted if (sizes := _nearest(plan.signature, *pair)) is not None]
    smallest = sorted(found, key=lambda sizes: math.prod(sizes.values()))[:1]
    return [sizes for sizes in found if _is_affordable(plan, sizes)] or smallest


def typical(signature: Signature, hints: object) -> list[Sizes]:
    """The caller's `typical_sizes`, checked."""
    listed = [hints] if isinstance(hints, Mapping) else hints
    if not isinstance(listed, list | tuple) or not all(isinstance(hint, Mapping) for hint in listed):
        raise HidetTypeError(f"typical_sizes must be a dict of sizes by name, or a list of them, not {hints!r}")
    names, checked = [symbol.name for symbol in signature.symbols], []
    for hint in listed:
        for name, size in hint.items():
            if name not in names:
                raise HidetValueError(f"typical_sizes names {name!r}, not a free size; {suggest(str(name), names)}")
            if isinstance(size, bool) or not isinstance(size, Integral) or int(size) < 1:
                raise HidetValueError(f"typical_sizes must give {name!r} a positive whole number, not {size!r}")
        if missing := [name for name in names if name not in hint]:
            raise HidetValueError(f"typical_sizes gives no value for {missing[0]!r} in {dict(hint)}")
        checked.append({name: int(hint[name]) for name in names})
        try:
            _check(signature, checked[-1])
        except HidetValueError as error:
            raise HidetValueError(f"the graph cannot run at the typical_sizes {dict(hint)}: {error}") from None
    return checked


def sample_sizes(plan: Plan, hints: Sequence[Sizes]) -> tuple[list[Sizes], list[Sizes]]:
    """Those to time at, no two of which share a bucket; and those only to check at."""
    if not plan.signature.symbols:
        return [{}], []
    timed: dict[object, Sizes] = {}
    for sizes in hints or _automatic(plan, _TIMED):
        timed.setdefault(bucket_of(sizes.values()), sizes)
    if not timed:
        raise HidetValueError("the tuner found no sizes that the graph accepts; give compile some as typical_sizes")
    checked = {tuple(sizes.values()): sizes for sizes in _automatic(plan, _CHECKED) if sizes not in timed.values()}
    return list(timed.values()), list(checked.values())


def source_digests(variant: Variant) -> list[str]:
    binary = variant.binary()
    return [hashlib.sha256(text).hexdigest() for text in (binary.sources or binary.files).values()]


def _trace_ranges(graph: FlowGraph, plan: Plan) -> list[Ranges]:
    """An input that decides a branch is often compared with a constant, such as a sample rate, so those are tried.

    Positive values come first, since the inputs that decide sizes are counts and scales.
    """
    compared = [x for op in graph.nodes if op.outputs[0].dtype is boolean for x in op.inputs if x.dtype.is_integer()]
    values = [value for x in compared if x.size == 1 for value in known_values(x) or ()]
    constants = [int(x.value) for x in values if isinstance(x, Const) and abs(x.value) < 1 << 31]
    return sorted(input_ranges(plan.signature.inputs, constants), key=lambda ranges: min(ranges) < 0)


def find_samples(session: Session, graph: FlowGraph, variant: Variant, hints: Sequence[Sizes]) -> list[Sample]:
    """The timed ones come first. Unless the plan is straight-line, each is learnt from a real run, which may fail."""
    plan, file, samples = variant.plan, cache(lambda: session.save(variant)), list[Sample]()
    timed, checked = sample_sizes(plan, hints)

    def run(sizes: Sizes) -> Result:
        if plan.program.is_straight_line and not plan.program.symbols:
            return Result(launches=[1] * len(plan.steps), launch_sizes=[[sizes]] * len(plan.steps))
        trial = Trial(kind="trace", files=[], sizes=sizes, threads=session.threads, ranges=_trace_ranges(graph, plan))
        subject = {"trial": "trace", "plan": plan_digest(plan, source_digests(variant)), "sizes": sizes}
        return session.result(subject, f"a run of {len(plan.steps)} steps", lambda: evolve(trial, files=[file()]))

    for guess in timed + checked:
        result = run(sizes := guess)
        if not result.launches and guess not in hints and (other := _inner_sizes_as_batch(plan.signature, guess)):
            result = run(sizes := other)
        if result.launches:
            launches, kernel_sizes = Counter[int](), dict[int, list[Sizes]]()
            for step, count, own in zip(plan.steps, result.launches, result.launch_sizes, strict=True):
                if count and step.call is None:
                    launches[step.kernel] += count
                    kernel_sizes.setdefault(step.kernel, own)
            samples.append(Sample(sizes, guess in timed, result.ranges, launches, kernel_sizes))
        elif guess in hints or (guess is timed[-1] and not samples and plan.steps):
            where = f" at the sizes {sizes}" if sizes else ""
            advice = "; give compile sizes that suit it, as typical_sizes" * bool(sizes and not hints)
            reason = result.skip_reason or result.fault
            warnings.warn(f"the graph is not tuned{where}: {reason}{advice}", RuntimeWarning, stacklevel=1)
        if guess is timed[-1] and not samples:
            break
    return samples
