"""Run a program in Python, a step at a time, for a back end that launches only straight-line plans."""

from collections.abc import Callable, Iterator, Sequence
from ctypes import Array, c_double, c_int64, c_void_p
from functools import partial

import numpy as np
from attrs import evolve

from hidet_core.errors import HidetMemoryError
from hidet_core.ir.evaluate import size_evaluator
from hidet_core.ir.expr import Dim, Symbol
from hidet_core.runtime import program
from hidet_core.runtime.host import borrow
from hidet_core.runtime.plan import Launcher, Library, Plan
from hidet_core.runtime.program import Block, Instruction, Machine, Stop
from hidet_core.tensor.device import Device
from hidet_core.tensor.storage import Memory, Storage

_ADDRESS_SPACE = 1 << 62


class _Piecewise:
    def __init__(self, plan: Plan, launchers: Sequence[Launcher], memory: Memory, device: Device, buffers: int) -> None:
        assert plan.program is not None
        self._body, self._launchers, self._memory, self._device = plan.program.body, launchers, memory, device
        self._positions = {symbol: position for position, symbol in enumerate(plan.symbols)}
        self.addresses, self.sizes = (c_void_p * buffers)(), (c_int64 * len(self._positions))()
        self._blocks: list[Storage | None] = [None] * buffers
        self._evaluator: Callable[[Dim], int] | None = None

    def run(self, seconds: "Array[c_double] | None") -> Iterator[tuple[Instruction, int]]:
        self._evaluator = None
        return self._run(self._body, seconds)

    def _run(self, block: Block, seconds: "Array[c_double] | None") -> Iterator[tuple[Instruction, int]]:
        for instruction in block:
            match instruction:
                case program.If(condition, then, otherwise):
                    yield from self._run(then if self._value(condition) else otherwise, seconds)
                case program.While(condition, body):
                    while self._value(condition):
                        yield from self._run(body, seconds)
                case _ if status := self._execute(instruction, seconds):
                    yield instruction, status

    def _execute(self, instruction: Instruction, seconds: "Array[c_double] | None") -> int:
        match instruction:
            case program.Launch(step):
                spent = None if seconds is None else (c_double * 1)()
                failure = self._launchers[step](self.addresses, self.sizes, spent)
                if seconds is not None and spent is not None:
                    seconds[step] += spent[0]
                return failure[1] if failure else 0
            case program.Let(symbols, values):
                return self._assign(symbols, list(map(self._value, values)))
            case program.Read(symbols, buffer):
                found = self._download(buffer, 8 * len(symbols)).view(np.int64).tolist()
                return self._assign(symbols, found) or (Stop.REFUSED if min(found) < 0 else 0)
            case program.Check(guard):
                return 0 if self._value(guard.condition) else Stop.REFUSED
            case program.Allocate(buffer, nbytes):
                return self._reserve(buffer, self._value(nbytes), 0)
            case program.Append(buffer, stack, index, nbytes):
                start = self._value(index) * self._value(nbytes)
                status = self._reserve(stack, start + self._value(nbytes), start)
                self.addresses[buffer] = (self.addresses[stack] or 0) + (0 if status else start)
                return status
            case program.Swap(a, b):
                self._blocks[a], self._blocks[b] = self._blocks[b], self._blocks[a]
                self.addresses[a], self.addresses[b] = self.addresses[b], self.addresses[a]
                return 0
        return Stop.CALL

    def _value(self, size: Dim) -> int:
        if self._evaluator is None:
            self._evaluator = size_evaluator(dict(zip(self._positions, self.sizes, strict=True)))
        return self._evaluator(size)

    def _assign(self, symbols: Sequence[Symbol], values: Sequence[int]) -> int:
        for symbol, value in zip(symbols, values, strict=True):
            if value >= 1 << 63:
                return Stop.TOO_LARGE
            self.sizes[self._positions[symbol]] = value
        self._evaluator = None
        return 0

    def _download(self, buffer: int, nbytes: int) -> np.ndarray[tuple[int, ...], np.dtype[np.uint8]]:
        return self._memory.download(borrow(self.addresses[buffer], nbytes, self._device)).reshape(-1).view(np.uint8)

    def _reserve(self, buffer: int, nbytes: int, kept: int) -> int:
        if not 0 <= nbytes < _ADDRESS_SPACE:
            return Stop.TOO_LARGE
        if (block := self._blocks[buffer]) is None or block.nbytes < nbytes:
            try:
                if kept:  # `Memory` cannot copy into a block, so the rows go by way of the host, ever more seldom
                    block = self._memory.upload(np.resize(self._download(buffer, kept), 2 * nbytes), self._device)
                else:
                    block = self._memory.allocate(max(nbytes, 1), self._device, lasting=True)
            except (HidetMemoryError, MemoryError):
                return Stop.TOO_LARGE
            self._blocks[buffer], self.addresses[buffer] = block, block.address
        return 0


def piecewise(plan: Plan, library: Library, memory: Memory, device: Device) -> Callable[[int], Machine]:
    """A maker of machines, given the number of buffers."""
    assert plan.program is not None
    alone = evolve(plan, program=evolve(plan.program, body=(program.Launch(0),)))
    launchers = [library.launcher(evolve(alone, steps=(step,))) for step in plan.steps]
    return partial(_Piecewise, plan, launchers, memory, device)
