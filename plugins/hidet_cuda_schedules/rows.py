"""Softmax and normalisation over contiguous rows. A group of threads shares a row, and reduces by shuffles.

    thread     0 1 2 3 0 1 2 3 ...       each has every nth chunk of the row

A row that fits in its group's registers is read once, through any prologue. A longer one is read again for each pass.
Where the length is symbolic there is a kernel of each kind, and the run chooses.
"""

import math
from collections.abc import Callable
from typing import Any

from hidet_core import Schedule, Target, TensorNode
from hidet_core.ir import Expr, accumulator_type, ceil_div, unravel, volume
from hidet_cuda_schedules.tiles import below, lanes_dividing
from hidet_lang import Script, cast, grid, inline, register_tensor, script
from hidet_lang.cuda import WARP, block_reduce, flat_launch, threadIdx
from hidet_ops.rows import RowFunction, RowTask

_BLOCK, _MOST_THREADS = 128, 512
_BYTES_PER_THREAD = 128
_SHORT = 512


class _SharedRow:
    """One thread's share of a `Row`. With a `capacity`, the longest that the row can be, it is kept in registers."""

    def __init__(self, x: TensorNode, y: TensorNode, split: int, threads: int, capacity: int | None) -> None:
        self._outer, self._inner, self._y, self._threads = x.shape[:split], x.shape[split:], y, threads
        self.length, self._wide = volume(self._inner), accumulator_type(x.dtype)
        self._lanes = lanes_dividing(self.length, x.dtype)
        self._steps = ceil_div(capacity or self.length, threads * self._lanes)
        self._is_exact = capacity is None or isinstance(self.length, int)
        self._number = flat_launch(volume(self._outer), max(_BLOCK, threads), threads)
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

    def map(self, function: RowFunction) -> None:
        """From now on, each element is `function` of what it was."""
        before, kept = self._value, self._kept
        self._value = lambda step, j: function(before(step, j))
        if kept is not None:
            self._keep(self._value, kept)
            self._value = lambda step, j: kept[step, j]

    @inline
    def max(self) -> Expr:
        peak = cast(-math.inf, self._wide)
        for step, j in self._points():
            if self._exists(step, j):
                peak = max(peak, self._value(step, j))
        return block_reduce("max", peak, self._threads)

    @inline
    def sums(self, *terms: RowFunction) -> list[Expr]:
        first, second = cast(0, self._wide), cast(0, self._wide)
        for step, j in self._points():
            if self._exists(step, j):
                first += terms[0](self._value(step, j))
                if len(terms) > 1:
                    second += terms[1](self._value(step, j))
        return [block_reduce("sum", total, self._threads) for total in [first, second][: len(terms)]]

    def let(self, value: Expr) -> Expr:
        return value  # it is arithmetic on registers, which the compiler moves out of loops

    @inline
    def store(self, function: RowFunction) -> None:
        for step, j in self._points():
            if self._exists(step, j):
                self._y[self._indices(step, j)] = function(self._value(step, j))


def _implement(task: RowTask, target: Target) -> Script:
    (x,), (y,), split = task.inputs, task.outputs, -task.row_axes
    length = volume(x.shape[split:])
    per_thread = _BYTES_PER_THREAD // accumulator_type(x.dtype).nbytes

    def kernel(threads: int, capacity: int | None) -> Script:
        @script
        def rows() -> None:
            task.compute_row(_SharedRow(x, y, split, threads, capacity))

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


SCHEDULE = Schedule(
    "rows", "cuda", _implement, task=RowTask, applies=lambda task, target: task.row_axes > 0, prologues=lambda task: [0]
)
