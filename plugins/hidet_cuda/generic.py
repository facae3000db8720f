"""The generic schedule: any task, straight from its definition.

Each stage is one launch, with intermediate stages in the workspace. It takes one of three forms:

    elements     a thread computes 16 bytes of neighbouring elements, with any reductions as serial loops
    groups       a warp or a block shares the reductions of one element, 16 bytes at a time, and then shuffles
    lines        a thread runs a scan along one line
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import frozen

from hidet_core import Schedule, Target, Task, TensorNode
from hidet_core.ir import (
    Computed,
    Dim,
    Expr,
    Load,
    Reduce,
    ScanCompute,
    Shape,
    accumulator_type,
    always_evaluated,
    as_shape,
    ceil_div,
    combine,
    identity,
    int64,
    loads,
    primitives,
    provable,
    replace_loads,
    rewrite,
    select,
    strided_loads,
    substitute,
    unravel,
    volume,
    walk,
)
from hidet_lang import Script, cast, grid, inline, script, workspace
from hidet_lang.cuda import WARP, block_reduce, flat_launch, threadIdx
from hidet_lang.ir import read_once

_THREADS = 256
_MOST_LANES = 8
# With this many elements, a thread for each keeps a GPU busy.
_PLENTY = 1 << 14
# What a symbolic size is taken to be when forms are compared. A poor guess is slow, and never wrong.
_TYPICAL_SIZE = 128


@frozen
class _Stage:
    """A definition, the tensors that get its elements, and the workspace that stands for earlier stages."""

    node: Computed
    homes: Sequence[TensorNode]
    stored: Mapping[Any, TensorNode]

    @property
    def value(self) -> Expr:
        return replace_loads(self.node.value, lambda x: Load(self.stored.get(x.tensor, x.tensor), x.indices))

    def at(self, value: Expr, indices: Sequence[Dim]) -> Expr:
        return substitute(value, dict(zip(self.node.axes, indices, strict=True)))


def _typical(shape: Shape) -> int:
    return math.prod(size if isinstance(size, int) else _TYPICAL_SIZE for size in shape)


def _extents(whole: Reduce) -> Shape:
    return as_shape(axis.extent for axis in whole.axes)


def _lanes(value: Expr, target: Target) -> int:
    """As many elements as fill a wide access to the narrowest tensor, within reason."""
    return min(_MOST_LANES, max(target.lanes(x.dtype) for x in [value, *loads(value)]))


@inline
def _store(stage: _Stage, indices: Sequence[Dim], value: Expr) -> None:
    for home in stage.homes:
        home[indices] = value


def _reductions(value: Expr) -> list[Reduce]:
    return [node for node in walk(value) if isinstance(node, Reduce)]


def _strided_across(stage: _Stage) -> int:
    """How many loads would scatter if neighbouring threads or lanes took neighbouring elements."""
    moving = [axis for axis, size in zip(stage.node.axes, stage.node.shape, strict=True) if size != 1]
    return strided_loads(stage.value, moving[-1]) if moving else len(loads(stage.value))


def _by_elements(stage: _Stage, target: Target) -> Script:
    shape, value = stage.node.shape, stage.value
    count, lanes = volume(shape), _lanes(value, target)
    if _reductions(value):  # here more threads are worth more than wide accesses, unless there are plenty
        while lanes > 1 and (_strided_across(stage) or _typical(shape) < _PLENTY * lanes or shape[-1] % lanes != 0):
            lanes //= 2

    @script
    def elements() -> None:
        first = flat_launch(ceil_div(count, lanes)) * lanes
        if first + lanes <= count:
            for j in grid(lanes, attrs="v"):
                indices = unravel(first + j, shape)
                _store(stage, indices, stage.at(value, indices))
        elif not provable(cast(count, int64) % lanes == 0):
            for j in range(count - first):
                indices = unravel(first + j, shape)
                _store(stage, indices, stage.at(value, indices))

    return elements


def _shared_reductions(stage: _Stage) -> list[Reduce]:
    """The reductions, if it pays for a group of threads to share each, and they are all outermost and unconditional."""
    found, certain = _reductions(stage.value), always_evaluated(stage.value)
    if not found or any(each not in certain or _reductions(each.body) for each in found):
        return []
    length = max(_typical(_extents(each)) for each in found)
    along = min(strided_loads(each.body, each.axes[-1]) for each in found)
    few = _typical(stage.node.shape) < _PLENTY // 8 and length >= 8 * WARP
    return found if few or (length >= WARP and along < _strided_across(stage)) else []


@frozen
class _Group:
    """`threads` that share the reduction `whole`. Given bare to a script, that would be computed on the spot."""

    whole: Reduce
    member: Expr
    threads: int

    @property
    def extents(self) -> Shape:
        return _extents(self.whole)

    def term(self, number: Dim) -> Expr:
        return substitute(self.whole.body, dict(zip(self.whole.axes, unravel(number, self.extents), strict=True)))


@inline
def _position(group: _Group) -> Expr:
    """The first place of the extreme, where NaN is the extreme: the least place among the threads that have it."""
    kind, dtype, length = group.whole.kind, group.whole.body.dtype, volume(group.extents)
    best, place = cast(identity(kind, dtype), dtype), cast(length, int64)
    for k in range(group.member, length, group.threads):  # type: ignore[call-overload]
        value = group.term(k)
        better = value > best if kind == "argmax" else value < best
        if place == length or better or (primitives.isnan(value) and best == best):
            best, place = value, k
    extreme = block_reduce(kind.removeprefix("arg"), best, group.threads)
    return block_reduce("min", select((best == extreme) | primitives.isnan(best), place, length), group.threads)


@inline
def _total(group: _Group, widest: int) -> Expr:
    kind, length = group.whole.kind, volume(group.extents)
    lanes = next(n for n in (8, 4, 2, 1) if n <= widest and provable(cast(length, int64) % n == 0))
    total = cast(identity(kind, group.whole.dtype), group.whole.dtype)
    for piece in range(group.member, length // lanes, group.threads):  # type: ignore[call-overload]
        for j in grid(lanes, attrs="v"):
            total = combine(kind, total, group.term(piece * lanes + j))
    return block_reduce(kind, total, group.threads)


def _shared(stage: _Stage, indices: Sequence[Dim], member: Expr, threads: int, target: Target) -> Callable[[], Expr]:
    """Emit the reductions of one element, and give what computes the rest of it."""
    value, totals = stage.at(stage.value, indices), dict[Expr, Expr]()
    for whole in _reductions(value):
        group = _Group(whole, member, threads)
        totals[whole] = _position(group) if whole.kind.startswith("arg") else _total(group, _lanes(whole.body, target))
    return lambda: rewrite(value, totals.get)


def _by_groups(stage: _Stage, target: Target) -> Script:
    shape, count = stage.node.shape, volume(stage.node.shape)
    length = max(_typical(_extents(each)) for each in _reductions(stage.value))
    threads = WARP if length < 1024 or _typical(shape) >= _PLENTY // 8 else _THREADS if length < 1 << 14 else 1024

    @script
    def groups() -> None:
        element, member = flat_launch(count, max(threads, _THREADS), threads), threadIdx.x % threads
        if element < count:  # the same for all of a group
            indices = unravel(element, shape)
            finish = _shared(stage, indices, member, threads, target)
            if member == 0:
                _store(stage, indices, finish())

    return groups


def _by_lines(stage: _Stage, scan: ScanCompute) -> Script:
    length, wide = scan.shape[scan.axis], accumulator_type(scan.dtype)
    others = scan.shape[: scan.axis] + scan.shape[scan.axis + 1 :]

    @script
    def lines() -> None:
        number = flat_launch(volume(others))
        if number < volume(others):
            line, total = unravel(number, others), cast(identity(scan.kind, wide), wide)
            for step in grid(length):
                indices = (*line[: scan.axis], length - 1 - step if scan.reverse else step, *line[scan.axis :])
                after = combine(scan.kind, total, cast(stage.at(stage.value, indices), wide))
                _store(stage, indices, total if scan.exclusive else after)
                total = after

    return lines


def _kernel(stage: _Stage, target: Target) -> Script:
    if isinstance(stage.node, ScanCompute):
        return _by_lines(stage, stage.node)
    return (_by_groups if _shared_reductions(stage) else _by_elements)(stage, target)


def _implement(task: Task, target: Target) -> Script:
    needed = {load.tensor for stage in task.stages.values() for load in loads(stage.value)}

    @script
    def generic() -> None:
        # An epilogue may replace an output's store, so one that a later stage reads is kept in the workspace too.
        stored = {node: workspace(node.dtype, node.shape) for node in task.stages if node in needed}
        for node, definition in task.stages.items():
            homes = [home for home in (stored.get(node), node) if home in (*stored.values(), *task.outputs)]
            if volume(node.shape) != 0:
                _kernel(_Stage(definition, homes, stored), target)()

    return generic


GENERIC = Schedule("generic", "cuda", _implement, prologues=read_once, priority=-100)
