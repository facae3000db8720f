"""Softmax and normalisation over contiguous rows. A group of threads shares a row, and reduces by shuffles.

    thread     0 1 2 3 0 1 2 3 ...       each has every nth chunk of the row

A row that fits in its group's registers is read once, through any prologue. A longer one is read again for each pass.
Where the length is symbolic there is a kernel of each kind, and the run chooses.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from hidet_core import Schedule, Target, TensorNode
from hidet_core.ir import Expr, accumulator_type, ceil_div, combine, identity, primitives, unravel, volume
from hidet_cuda_schedules.tiles import below, lanes_dividing
from hidet_lang import Script, attrs, cast, grid, inline, register_tensor, script
from hidet_lang.cuda import WARP, block_reduce, blockIdx, threadIdx
from hidet_ops.activation import SoftmaxTask
from hidet_ops.normalize import NormalizeTask

Function: TypeAlias = Callable[[Expr], Any]

_BLOCK, _MOST_THREADS = 128, 512
_BYTES_PER_THREAD = 128
_SHORT = 512


class _Row:
    """One thread's share of a row. With a `capacity`, the longest that the row can be, it is kept in registers."""

    def __init__(self, x: TensorNode, split: int, threads: int, capacity: int | None) -> None:
        self._outer, self._inner, self._threads = x.shape[:split], x.shape[split:], threads
        self.length, self._wide = volume(self._inner), accumulator_type(x.dtype)
        self._lanes = lanes_dividing(self.length, x.dtype)
        self._steps = ceil_div(capacity or self.length, threads * self._lanes)
        self._is_exact = capacity is None or isinstance(self.length, int)
        self._number = blockIdx.x * max(1, _BLOCK // threads) + threadIdx.x // threads
        self._kept = None if capacity is None else register_tensor(self._wide, [self._steps, self._lanes])
        self._value: Callable[[Expr, Expr], Expr] = lambda step, j: cast(x[self._indices(step, j)], self._wide)
        self.map(lambda value: value)

    def _place(self, step: Expr, j: Expr) -> Any:
        return (step * self._threads + threadIdx.x % self._threads) * self._lanes + j

    def _indices(self, step: Expr, j: Expr) -> tuple[Expr, ...]:
        return *unravel(self._number, self._outer), *unravel(self._place(step, j), self._inner)

    def _points(self) -> Any:
        return grid(self._steps, self._lanes, attrs=".v" if self._kept is None else "uv")

    def _exists(self, step: Expr, j: Expr) -> Any:
        """Threads with nothing to do still go through the motions, since shuffles need the whole warp."""
        place, stride = self._place(step, j), self._threads * self._lanes
        along = below(place, self.length, stride) if self._is_exact else place < self.length
        return (self._number < volume(self._outer)) & along

    @inline
    def _keep(self, value: Callable[[Expr, Expr], Expr], kept: TensorNode) -> None:
        for step, j in self._points():
            kept[step, j] = value(step, j) if self._exists(step, j) else 0

    def map(self, function: Function) -> None:
        """From now on, each element is `function` of what it was."""
        before, kept = self._value, self._kept
        self._value = lambda step, j: function(before(step, j))
        if kept is not None:
            self._keep(self._value, kept)
            self._value = lambda step, j: kept[step, j]

    @inline
    def reduce(self, kind: str, term: Function = lambda value: value) -> Expr:
        total = cast(identity(kind, self._wide), self._wide)
        for step, j in self._points():
            if self._exists(step, j):
                total = combine(kind, total, term(self._value(step, j)))
        return block_reduce(kind, total, self._threads)

    @inline
    def moments(self, centre: Expr) -> tuple[Expr, Expr]:
        """The means of `row - centre` and of its squares, in one pass."""
        total, squares = cast(0, self._wide), cast(0, self._wide)
        for step, j in self._points():
            if self._exists(step, j):
                deviation = self._value(step, j) - centre
                total += deviation
                squares += deviation * deviation
        error = block_reduce("sum", total, self._threads) / self.length
        return error, block_reduce("sum", squares, self._threads) / self.length

    @inline
    def store(self, y: TensorNode, function: Function) -> None:
        for step, j in self._points():
            if self._exists(step, j):
                y[self._indices(step, j)] = function(self._value(step, j))


def _over_rows(x: TensorNode, split: int, body: Callable[[_Row], None]) -> Script:
    count, length = volume(x.shape[:split]), volume(x.shape[split:])
    per_thread = _BYTES_PER_THREAD // accumulator_type(x.dtype).nbytes

    def kernel(threads: int, capacity: int | None) -> Script:
        @script
        def rows() -> None:
            attrs.func_kind = "cuda_kernel"
            attrs.cuda.grid_dim = ceil_div(count, max(1, _BLOCK // threads))
            attrs.cuda.block_dim = max(_BLOCK, threads)
            body(_Row(x, split, threads, capacity))

        return rows

    def in_registers(capacity: int) -> Script:
        chunks = -(-capacity // lanes_dividing(length, x.dtype))
        threads = 1 << math.ceil(math.log2(max(min(chunks, WARP), capacity / per_thread)))
        return kernel(threads if threads <= WARP else max(threads, _BLOCK), capacity)

    longest = _MOST_THREADS * per_thread if isinstance(length, int) else _SHORT

    @script
    def launch() -> None:
        if length > longest:
            kernel(_MOST_THREADS, None)()
        elif length > 0:
            in_registers(length if isinstance(length, int) else _SHORT)()

    return launch


def _softmax(task: SoftmaxTask, target: Target) -> Script:
    (x,), (y,) = task.inputs, task.outputs

    @inline
    def softmax(row: _Row) -> None:
        peak = row.reduce("max")
        if task.attrs["log"]:
            shift = primitives.log(row.reduce("sum", lambda value: primitives.exp(value - peak)))
            row.store(y, lambda value: value - peak - shift)
        else:
            row.map(lambda value: primitives.exp(value - peak))
            scale = 1 / row.reduce("sum")
            row.store(y, lambda value: value * scale)

    return _over_rows(x, x.ndim - 1, softmax)


def _normalize(task: NormalizeTask, target: Target) -> Script:
    (x,), (y,) = task.inputs, task.outputs

    @inline
    def normalize(row: _Row) -> None:
        estimate = row.reduce("sum") / row.length
        mean, scale = task.mean_and_scale(estimate, *row.moments(estimate))
        row.store(y, lambda value: (value - mean) * scale)

    return _over_rows(x, x.ndim - task.attrs["num_last_dims"], normalize)


def _is_contiguous(task: SoftmaxTask, target: Target) -> bool:
    return bool(task.inputs[0].ndim == task.attrs["axis"] + 1)


SOFTMAX = Schedule("softmax", "cuda", _softmax, task=SoftmaxTask, applies=_is_contiguous, prologues=lambda task: [0])
NORMALIZE = Schedule("normalize", "cuda", _normalize, task=NormalizeTask, prologues=lambda task: [0])
