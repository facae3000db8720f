"""Assemble a plan's program into the table that support/program.c runs.

Its registers are the plan's symbols, and after them the constants and the intermediate results of its sizes.
"""

import ctypes
import struct
import weakref
from collections.abc import Callable, Iterator
from ctypes import Array, c_double, c_int64, c_void_p
from functools import partial

from hidet_core import DataType, Plan, program
from hidet_core.ir import Call, Const, Dim, Expr, as_expr, float32, float64, int64, walk
from hidet_cpu.calls import Sites

# In the order of the enumeration in program.c.
_OPCODES = (
    *("end", "kernel", "jump", "unless", "check", "read", "allocate", "append", "swap", "call"),
    *("move", "select", "add", "sub", "mul", "floordiv", "div", "min", "max", "eq", "lt", "le", "wrap"),
    *("to_real", "to_integer", "narrow", "fadd", "fsub", "fmul", "fdiv", "fmin", "fmax", "feq", "flt", "fle"),
    *("ffloor", "fceil", "ftrunc", "fround", "fsqrt"),
)
_ON_BOOLEANS = {"and": "min", "or": "max"}


class _Inexpressible(Exception):
    """A size uses a function that the table has no word for."""


class _Assembler:
    """`origins` has the instruction that each position in `words` comes from. A kernel's entry is left open."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._fixed: dict[Expr, int] = {symbol: i for i, symbol in enumerate(plan.symbols)}
        self.registers = [0] * len(plan.symbols)
        self.words: list[int] = []
        self.origins: dict[int, program.Instruction] = {}
        self._current: program.Instruction = program.Launch(0)

    def emit(self, opcode: str, *operands: int) -> int:
        """Every instruction but a kernel has four operands. Gives its position."""
        if opcode not in _OPCODES:
            raise _Inexpressible
        self.origins[position := len(self.words)] = self._current
        self.words += [_OPCODES.index(opcode), *operands, *[0] * (4 - len(operands))]
        return position

    def _apply(self, opcode: str, *operands: int) -> int:
        self.registers.append(0)
        self.emit(opcode, result := len(self.registers) - 1, *operands)
        return result

    def value(self, size: Dim) -> int:
        """The register that will hold `size`."""
        found: dict[Expr, int] = {}
        for node in walk(root := as_expr(size)):
            if not (node.dtype in (float32, float64) or node.dtype.kind in ("int", "bool")):
                raise _Inexpressible
            if isinstance(node, Const) and node not in self._fixed:
                self._fixed[node] = len(self.registers)
                real = node.dtype.is_float()
                self.registers.append(struct.unpack("q", struct.pack("d", node.value))[0] if real else int(node.value))
            if isinstance(node, Call):
                result = self._call(node.op, node.args[-1].dtype, node.dtype, [found[arg] for arg in node.args])
                found[node] = self._fitted(result, node.dtype)
            else:
                found[node] = self._fixed[node]
        return found[root]

    def _fitted(self, register: int, dtype: DataType) -> int:
        """Registers hold int64 and float64, and narrower types are rounded or wrapped after each operation."""
        if dtype.kind == "int" and dtype is not int64:
            return self._apply("wrap", register, self.value(64 - 8 * dtype.nbytes))
        return self._apply("narrow", register) if dtype is float32 else register

    def _call(self, op: str, given: DataType, result: DataType, args: list[int]) -> int:
        prefix, zero = "f" * given.is_float(), self.value(0)  # which is 0.0 too
        match op:
            case "select" | "cond":
                return self._apply("select", *args)
            case "cast" if result.is_boolean():
                return self._call("ne", given, result, [args[0], zero])
            case "cast" if given.is_float() != result.is_float():
                return self._apply("to_real" if result.is_float() else "to_integer", *args)
            case "cast":
                return args[0]
            case "not":
                return self._apply("eq", args[0], zero)
            case "ne":
                return self._apply("eq", self._apply(prefix + "eq", *args), zero)
            case "neg":
                return self._apply(prefix + "sub", zero, args[0])
            case "abs":
                return self._apply(prefix + "max", args[0], self._call("neg", given, result, args))
            case "mod" | "fmod" if not given.is_float():
                quotient = self._apply("floordiv" if op == "mod" else "div", *args)
                return self._apply("sub", args[0], self._apply("mul", quotient, args[1]))
        if given.is_boolean() and op not in (*_ON_BOOLEANS, "eq", "lt", "le", "min", "max"):
            raise _Inexpressible
        return self._apply(prefix + _ON_BOOLEANS.get(op, op), *args)

    def block(self, block: program.Block) -> None:
        for instruction in block:
            self._current = instruction
            self._instruction(instruction)

    def _land(self, jump: int) -> None:
        self.words[jump + 1] = len(self.words)

    def _instruction(self, instruction: program.Instruction) -> None:
        match instruction:
            case program.Launch(number):
                step = self._plan.steps[number]
                self.emit("kernel", 0, len(step.buffers), len(step.sizes), number)
                self.words += [*step.buffers, *step.sizes]
            case program.Let(symbols, values):
                results = [self._apply("move", self.value(value)) for value in values]
                for symbol, result in zip(symbols, results, strict=True):
                    self.emit("move", self._fixed[symbol], result)
            case program.Read(symbols, buffer):
                for element, symbol in enumerate(symbols):
                    self.emit("read", self._fixed[symbol], buffer, element)
            case program.Check(guard):
                self.emit("check", self.value(guard.condition))
            case program.Allocate(buffer, nbytes):
                self.emit("allocate", buffer, self.value(nbytes))
            case program.Append(buffer, stack, index, nbytes):
                self.emit("append", buffer, stack, self.value(as_expr(index) * nbytes), self.value(nbytes))
            case program.Swap(first, second):
                self.emit("swap", first, second)
            case program.If(condition, then, otherwise):
                skip = self.emit("unless", 0, self.value(condition))
                self.block(then)
                leave = self.emit("jump")
                self._land(skip)
                self.block(otherwise)
                self._land(leave)
            case program.While(condition, body):
                top = len(self.words)
                leave = self.emit("unless", 0, self.value(condition))
                self.block(body)
                self.emit("jump", top)
                self._land(leave)
            case program.HostCall():
                self.emit("call")


class _Machine:
    def __init__(self, assembler: _Assembler, new: Callable[[], Sites], runtime: ctypes.CDLL, buffers: int) -> None:
        sites = new()
        self._origins, self._interpret = assembler.origins, sites.around(runtime.hidet_interpret)
        self._table = (c_int64 * len(assembler.words))(*assembler.words)
        for position, instruction in assembler.origins.items():
            if isinstance(instruction, program.Launch):
                self._table[position + 1] = sites.entries[instruction.step]
        self.addresses = (c_void_p * buffers)()
        self.sizes = (c_int64 * len(assembler.registers))(*assembler.registers)
        self._capacities = (c_int64 * buffers)()
        weakref.finalize(self, runtime.hidet_free_blocks, self.addresses, self._capacities, buffers).atexit = False

    def run(self, seconds: "Array[c_double] | None") -> Iterator[tuple[program.Instruction, int]]:
        start = 0
        # ctypes releases the GIL.
        while stop := self._interpret(self._table, start, self.addresses, self._capacities, self.sizes, seconds):
            yield self._origins[stop >> 8], stop & 0xFF
            start = (stop >> 8) + 5


def interpreter(
    plan: Plan, sites: Callable[[], Sites], runtime: ctypes.CDLL
) -> Callable[[int], program.Machine] | None:
    """None if the table cannot say one of the plan's sizes, which leaves the program to the core."""
    assert plan.program is not None
    assembler = _Assembler(plan)
    try:
        assembler.block(plan.program.body)
    except _Inexpressible:
        return None
    del assembler.origins[assembler.emit("end")]
    runtime.hidet_interpret.argtypes = [c_void_p, c_int64, c_void_p, c_void_p, c_void_p, c_void_p]
    runtime.hidet_interpret.restype = c_int64
    runtime.hidet_free_blocks.argtypes = [c_void_p, c_void_p, c_int64]
    return partial(_Machine, assembler, sites, runtime)
