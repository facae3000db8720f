"""Running a plan that has a program: some of its sizes, its outputs' among them, are known only as it goes."""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from ctypes import Array, c_double
from functools import lru_cache

from hidet_core.errors import HidetError, HidetMemoryError, HidetValueError, blame
from hidet_core.ir.evaluate import failure_error, size_evaluator
from hidet_core.ir.expr import Dim, Symbol
from hidet_core.ir.traverse import symbols_in
from hidet_core.runtime import program
from hidet_core.runtime.executor import Executor
from hidet_core.runtime.host import borrow, find_host_function
from hidet_core.runtime.piecewise import piecewise
from hidet_core.runtime.plan import Choices, Library, Plan
from hidet_core.runtime.program import DRAWS, ENTROPY, Instruction, Machine, Stop
from hidet_core.runtime.signature import Signature, TensorSpec, name_sources
from hidet_core.tensor.device import Device
from hidet_core.tensor.storage import Memory
from hidet_core.tensor.tensor import Tensor

_REMEMBERED_SHAPES = 256
_ADDRESS_SPACE = 1 << 62
_DRAWS_PER_RUN = 1 << 28


def late_outputs(signature: Signature) -> list[int]:
    """The positions of the outputs whose shapes the input shapes do not decide. They are computed into blocks."""
    known = set(signature.symbols)
    return [i for i, spec in enumerate(signature.outputs) if not known.issuperset(symbols_in(spec.shape))]


def _on_entry(
    signature: Signature, late: Sequence[int], shapes: Sequence[tuple[int, ...]]
) -> tuple[list[int], list[int]]:
    """The values of the signature's symbols, and the bytes of each output that is not `late`."""
    value = size_evaluator({s: size for s, size in signature.bind(shapes).items() if isinstance(size, int)})
    nbytes = [
        0 if position in late else spec.dtype.nbytes * math.prod(map(value, spec.shape))
        for position, spec in enumerate(signature.outputs)
    ]
    if sum(nbytes) >= _ADDRESS_SPACE:
        raise HidetValueError(f"these input shapes need {sum(nbytes)} bytes, more than can be addressed")
    return list(map(value, signature.symbols)), nbytes


class ProgramExecutor(Executor):
    """A library that has `interpreter(plan)` runs the program itself. Failing that, the core does."""

    def __init__(self, plan: Plan, library: Library, weights: Sequence[Tensor], memory: Memory, device: Device) -> None:
        assert plan.program is not None
        super().__init__(plan, lambda addresses, sizes, seconds: None, weights, memory, device)
        native = library.interpreter(plan) if hasattr(library, "interpreter") else None
        self._new_machine: Callable[[int], Machine] = native or piecewise(plan, library, memory, device)
        self._machines: list[Machine] = []
        self._symbols, self._runs = plan.symbols, itertools.count()
        self._late = late = late_outputs(signature := plan.signature)
        self._on_entry = lru_cache(_REMEMBERED_SHAPES)(lambda *shapes: _on_entry(signature, late, shapes))
        positions = {symbol: position for position, symbol in enumerate(self._symbols)}
        self._random = (positions[DRAWS], positions[ENTROPY]) if DRAWS in positions else None
        calls = [each for each in program.instructions(plan.program.body) if isinstance(each, program.HostCall)]
        self._functions = {call.name: find_host_function(call.name).function for call in calls}

    def run(
        self,
        inputs: Sequence[Tensor],
        threads: int,
        *,
        seconds: "Array[c_double] | None" = None,
        lasting: bool = False,
        choices: Choices | None = None,
    ) -> list[Tensor]:
        plan = self.plan
        plan.signature.check_types(inputs)
        given = [self._storage(tensor, position) for position, tensor in enumerate(inputs)]
        sizes, nbytes = self._on_entry(*[tensor.shape for tensor in inputs])
        donated = self._donated(given)
        outputs = {
            i: donated[i] if i in donated else self._memory.allocate(size, self.device)
            for i, size in enumerate(nbytes)
            if i not in self._late
        }
        machine = self._machine()
        for buffer, storage in [*enumerate(given), *((len(given) + i, storage) for i, storage in outputs.items())]:
            machine.addresses[buffer] = storage.address
        machine.sizes[: 1 + len(sizes)] = [threads, *sizes]
        if self._random:
            draws, entropy = self._random
            machine.sizes[draws] = next(self._runs) * _DRAWS_PER_RUN
            machine.sizes[entropy] = int.from_bytes(os.urandom(8)) >> 2

        for instruction, status in machine.run(seconds):
            if status != Stop.CALL:
                raise self._error(instruction, status, self._evaluator(machine))  # the machine and its blocks go
            assert isinstance(instruction, program.HostCall)
            self._call(instruction, machine)
        value = self._evaluator(machine)
        results = [
            Tensor(tuple(map(value, spec.shape)), spec.dtype, self.device, outputs[i])
            if i in outputs
            else self._view(spec, machine, len(given) + i, value).copy()
            for i, spec in enumerate(plan.signature.outputs)
        ]
        self._machines.append(machine)
        return results

    def _machine(self) -> Machine:
        try:
            return self._machines.pop()
        except IndexError:
            first = len(self.plan.signature.inputs) + len(self.plan.signature.outputs)
            machine = self._new_machine(first + len(self.weights) + len(self.plan.slots))
            for buffer, weight in enumerate(self.weights, first):
                machine.addresses[buffer] = None if weight.storage is None else weight.storage.address
            return machine

    def _evaluator(self, machine: Machine) -> Callable[[Dim], int]:
        return size_evaluator(dict(zip(self._symbols, machine.sizes[: len(self._symbols)], strict=True)))

    def _view(self, spec: TensorSpec, machine: Machine, buffer: int, value: Callable[[Dim], int]) -> Tensor:
        shape = tuple(map(value, spec.shape))
        storage = borrow(machine.addresses[buffer], spec.dtype.nbytes * math.prod(shape), self.device)
        return Tensor(shape, spec.dtype, self.device, storage)

    def _call(self, call: program.HostCall, machine: Machine) -> None:
        value, specs = self._evaluator(machine), call.inputs + call.outputs
        tensors = [self._view(spec, machine, buffer, value) for spec, buffer in zip(specs, call.buffers, strict=True)]
        with blame(f"the host function {call.name!r}, in {name_sources(call.sources, 'the graph')},"):
            self._functions[call.name](tensors[: len(call.inputs)], tensors[len(call.inputs) :], **call.attributes)

    def _error(self, instruction: Instruction, status: int, value: Callable[[Dim], int]) -> HidetError:
        def values(symbols: Sequence[Symbol]) -> str:
            return " and ".join(f"{symbol} = {value(symbol)}" for symbol in symbols)

        if isinstance(instruction, program.Launch):
            step = self.plan.steps[instruction.step]
            return failure_error(status, name_sources(step.sources, f"the kernel {step.name}"))
        culprit = instruction.guard if isinstance(instruction, program.Check) else instruction
        where = name_sources(getattr(culprit, "sources", ()), "the graph")
        match instruction:
            case program.Check(guard) if status == Stop.REFUSED:
                found = values(symbols_in([guard.condition]))
                return HidetValueError(
                    f"the sizes do not suit {where}: {guard.reason}, which needs {guard.condition}, with {found}"
                )
            case program.Read(symbols):
                return HidetValueError(f"a size cannot be negative, but in {where} it is {min(map(value, symbols))}")
            case program.Allocate(_, nbytes) | program.Append(_, _, _, nbytes):
                return HidetMemoryError(f"cannot allocate {value(nbytes):,} bytes on {self.device} for {where}")
        return HidetMemoryError(f"a size in {where} is larger than can be addressed")
