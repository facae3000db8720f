"""The values of a plan's symbols at which candidates are timed and checked."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import TypeAlias

from attrs import frozen

from hidet_core.errors import HidetTypeError, HidetValueError, suggest
from hidet_core.ir.evaluate import size_evaluator
from hidet_core.ir.expr import Dim, Symbol
from hidet_core.runtime.plan import THREADS, Plan, bucket_of
from hidet_core.runtime.signature import Signature, TensorSpec

# By name, in the order of the signature's symbols.
Sizes: TypeAlias = dict[str, int]

# Each is a batch size and a size for the other symbols. Those that are only checked are ones that no tile divides.
_TIMED = ((1, 128), (1, 16), (1, 1))
_CHECKED = ((2, 3), (3, 37), (1, 389))
_LARGEST_SIZE = 1024
_MOST_FLOPS, _MOST_BYTES = 5e10, 1 << 30


@frozen
class Probes:
    """Candidates must be right at all of these. No two that are `timed` share a bucket."""

    timed: list[Sizes]
    checked: list[Sizes]


def evaluator(sizes: Sizes, threads: int = 1) -> Callable[[Dim], int]:
    return size_evaluator({THREADS: threads} | {Symbol(name): size for name, size in sizes.items()})


def shape_at(spec: TensorSpec, sizes: Sizes) -> tuple[int, ...]:
    return tuple(map(evaluator(sizes), spec.shape))


def bytes_at(specs: Sequence[TensorSpec], sizes: Sizes) -> int:
    return sum(spec.dtype.nbytes * math.prod(shape_at(spec, sizes)) for spec in specs)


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


def _is_affordable(plan: Plan, sizes: Sizes) -> bool:
    value, signature = evaluator(sizes), plan.signature
    nbytes = bytes_at(signature.inputs + signature.outputs, sizes) + sum(max(map(value, slot)) for slot in plan.slots)
    return nbytes <= _MOST_BYTES and sum(value(step.flops) for step in plan.steps) <= _MOST_FLOPS


def _automatic(plan: Plan, levels: Sequence[tuple[int, int]]) -> list[Sizes]:
    """Those that are quick to run, or failing that the smallest."""
    found = [sizes for level in levels if (sizes := _nearest(plan.signature, *level)) is not None]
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


def find_probes(plan: Plan, hints: Sequence[Sizes]) -> Probes:
    if not plan.signature.symbols:
        return Probes([{}], [])
    timed: dict[object, Sizes] = {}
    for sizes in hints or _automatic(plan, _TIMED):
        timed.setdefault(bucket_of(sizes.values()), sizes)
    if not timed:
        raise HidetValueError("the tuner found no sizes that the graph accepts; give compile some as typical_sizes")
    checked = {tuple(sizes.values()): sizes for sizes in _automatic(plan, _CHECKED) if sizes not in timed.values()}
    return Probes(list(timed.values()), list(checked.values()))
