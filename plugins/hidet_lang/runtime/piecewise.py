"""Run a program in Python, for a back end that launches only straight-line plans. Each run of launches is one call."""

import itertools
from collections.abc import Callable, Sequence
from ctypes import Array, c_double, c_int64, c_void_p
from functools import cache, partial
from typing import TypeAlias

import numpy as np

from hidet_core import Device, HidetMemoryError, Storage
from hidet_core.ir import Dim, Symbol, size_evaluator
from hidet_core.runtime import ADDRESS_SPACE, Launcher, Library, Plan, borrow, fits, memory_of, program

_Failure: TypeAlias = tuple[program.Instruction, int] | None
_CallHost: TypeAlias = Callable[[program.Machine, program.HostCall], None]
# By the first step of each run of launches: all its steps, and their launcher.
_Launchers: TypeAlias = dict[int, tuple[list[int], Launcher]]


class _Piecewise:
    """`body` keeps only the first of each run of launches."""

    def __init__(
        self,
        plan: Plan,
        body: program.Block,
        launchers: Callable[[tuple[int, ...]], _Launchers],
        device: Device,
        buffers: int,
    ) -> None:
        self._body, self._launchers_for, self._memory, self._device = body, launchers, memory_of(device), device
        self._positions = {symbol: position for position, symbol in enumerate(plan.symbols)}
        self.addresses, self.sizes = (c_void_p * buffers)(), (c_int64 * len(self._positions))()
        self._blocks: list[Storage | None] = [None] * buffers
        self._evaluator: Callable[[Dim], int] | None = None

    def choose(self, choices: tuple[int, ...]) -> None:
        self._launchers = self._launchers_for(choices)

    def run(self, seconds: "Array[c_double] | None", call_host: _CallHost) -> _Failure:
        self._evaluator = None
        return self._run(self._body, seconds, call_host)

    def _run(self, block: program.Block, seconds: "Array[c_double] | None", call_host: _CallHost) -> _Failure:
        failure: _Failure = None
        for instruction in block:
            match instruction:
                case program.Launch(step):
                    failure = self._launch(*self._launchers[step], seconds)
                case program.If(condition, then, otherwise):
                    failure = self._run(then if self._value(condition) else otherwise, seconds, call_host)
                case program.While(condition, body):
                    while not failure and self._value(condition):
                        failure = self._run(body, seconds, call_host)
                case program.HostCall():
                    call_host(self, instruction)
                case _ if status := self._execute(instruction):
                    failure = instruction, status
            if failure:
                break
        return failure

    def _launch(self, steps: list[int], launcher: Launcher, seconds: "Array[c_double] | None") -> _Failure:
        spent = None if seconds is None else (c_double * len(steps))()
        failure = launcher(self.addresses, self.sizes, spent)
        if seconds is not None and spent is not None:
            for step, each in zip(steps, spent, strict=True):
                seconds[step] += each
        return failure and (program.Launch(steps[failure[0]]), failure[1])

    def _execute(self, instruction: program.Instruction) -> int:
        match instruction:
            case program.Let(symbols, values):
                return self._assign(symbols, list(map(self._value, values)))
            case program.Read(symbols, buffer):
                found = self._download(buffer, 8 * len(symbols)).view(np.int64).tolist()
                return self._assign(symbols, found) or (program.Stop.REFUSED if min(found) < 0 else 0)
            case program.Check(guard) if not self._value(guard.condition):
                return program.Stop.REFUSED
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

    def _value(self, size: Dim) -> int:
        if self._evaluator is None:
            self._evaluator = size_evaluator(dict(zip(self._positions, self.sizes, strict=True)))
        return self._evaluator(size)

    def _assign(self, symbols: Sequence[Symbol], values: Sequence[int]) -> int:
        for symbol, value in zip(symbols, values, strict=True):
            if value >= 1 << 63:
                return program.Stop.TOO_LARGE
            self.sizes[self._positions[symbol]] = value
        self._evaluator = None
        return 0

    def _download(self, buffer: int, nbytes: int) -> np.ndarray[tuple[int, ...], np.dtype[np.uint8]]:
        return self._memory.download(borrow(self.addresses[buffer], nbytes, self._device)).reshape(-1).view(np.uint8)

    def _reserve(self, buffer: int, nbytes: int, kept: int) -> int:
        if not 0 <= nbytes < ADDRESS_SPACE:
            return program.Stop.TOO_LARGE
        if (block := self._blocks[buffer]) is None or not (block.nbytes >= nbytes if kept else fits(block, nbytes)):
            try:
                if kept:  # `Memory` need not have `copy_into`, so the rows go by way of the host, ever more seldom
                    block = self._memory.upload(np.resize(self._download(buffer, kept), 2 * nbytes), self._device)
                else:
                    block = self._memory.allocate(max(nbytes, 1), self._device, lasting=True)
            except (HidetMemoryError, MemoryError):
                return program.Stop.TOO_LARGE
            self._blocks[buffer], self.addresses[buffer] = block, block.address
        return 0


def piecewise(library: Library, plan: Plan, device: Device) -> Callable[[int], program.Machine]:
    """A maker of machines, given the number of buffers."""
    nested = (
        getattr(x, name, ()) for x in program.instructions(plan.program.body) for name in ("then", "otherwise", "body")
    )
    runs = {}
    for block in plan.program.body, *nested:
        for _, group in itertools.groupby(block, type):
            if steps := [each.step for each in group if isinstance(each, program.Launch)]:
                runs[steps[0]] = steps
    code = plan.program.transform(lambda x: [] if isinstance(x, program.Launch) and x.step not in runs else [x])

    @cache
    def launchers(choices: tuple[int, ...]) -> _Launchers:
        chosen = plan.choose(choices).steps
        return {
            first: (run, library.launcher(plan.of_steps([chosen[step] for step in run]))) for first, run in runs.items()
        }

    launchers(plan.defaults)  # code that cannot be loaded is reported now
    return partial(_Piecewise, plan, code.body, launchers, device)
