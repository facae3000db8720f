"""Assemble a plan's program into the table that support/program.c runs.

Its registers are the plan's symbols, and after them the constants and the intermediate results of its sizes.
"""

import bisect
import struct
from collections.abc import Callable, Sequence
from typing import TypeVar

from hidet_core import DataType
from hidet_core.ir import Call, Const, Dim, Expr, as_expr, float32, float64, int64, walk
from hidet_core.runtime import Plan, Step, program

Entry = TypeVar("Entry")

# As in program.h.
WORDS, PAUSE = 5, 64

# In the order of the enumeration in program.c.
_OPCODES = (
    *("end", "kernel", "jump", "unless", "check", "read", "allocate", "append", "swap", "call"),
    *("move", "select", "add", "sub", "mul", "floordiv", "div", "min", "max", "eq", "lt", "le", "wrap"),
    *("to_real", "to_integer", "narrow", "fadd", "fsub", "fmul", "fdiv", "fmin", "fmax", "feq", "flt", "fle"),
    *("ffloor", "fceil", "ftrunc", "fround", "fsqrt", "poll"),
)
_ON_BOOLEANS = {"and": "min", "or": "max"}


class _Inexpressible(Exception):
    """A size uses a function that the table has no word for."""


class Assembly:
    """The table for a plan. Unless the runtime `can_poll`, a loop pauses by the count of its trips, not by the clock.

    At each position in `deferred` the table pauses, for its caller to put the value of a size into a register.
    `results` are the registers that hold the sizes `wanted` when it has ended.
    """

    def __init__(self, plan: Plan, wanted: Sequence[Dim] = (), *, can_poll: bool = True) -> None:
        self._plan, self._can_poll = plan, can_poll
        self._fixed: dict[Expr, int] = {symbol: i for i, symbol in enumerate(plan.symbols)}
        self.registers = [0] * len(plan.symbols)
        self.deferred: dict[int, tuple[int, Expr]] = {}
        # The position at which the code of each instruction starts or goes on.
        self.origins: list[tuple[int, program.Instruction]] = []
        self._words: list[int] = []
        self._launches: dict[int, int] = {}
        self._block(plan.program.body)
        self.origins.append((len(self._words), program.Let((), ())))
        self.results = list(map(self._value, wanted))
        self._emit("end")

    def origin(self, position: int) -> program.Instruction:
        return self.origins[bisect.bisect_right(self.origins, position, key=lambda pair: pair[0]) - 1][1]

    def table(self, choices: Sequence[int], entry: Callable[[int, Step], Entry]) -> list[int | Entry]:
        """The words, with the chosen alternative of each step, and the `entry` for its position and itself."""
        words: list[int | Entry] = [*self._words]
        for position, number in self._launches.items():
            step = self._plan.steps[number]
            room, step = _most_arguments(step), step.choose(choices[number]) if choices[number] else step
            arguments, count = (*step.buffers, *step.sizes), len(step.buffers)
            words[position + 1 : position + 4] = entry(number, step), count, room - count
            words[position + WORDS : position + WORDS + len(arguments)] = arguments
        return words

    def _emit(self, opcode: str, *operands: int) -> int:
        """Every instruction has four operands. Gives its position."""
        if opcode not in _OPCODES:
            raise _Inexpressible
        self._words += [_OPCODES.index(opcode), *operands, *[0] * (4 - len(operands))]
        return len(self._words) - WORDS

    def _register(self, value: int = 0) -> int:
        self.registers.append(value)
        return len(self.registers) - 1

    def _apply(self, opcode: str, *operands: int) -> int:
        self._emit(opcode, result := self._register(), *operands)
        return result

    def _value(self, size: Dim) -> int:
        """The register that will hold `size`."""
        start = len(self._words)
        try:
            return self._calculation(size)
        except _Inexpressible:
            del self._words[start:]
            self.deferred[self._emit("call")] = (result := self._register()), as_expr(size)
            return result

    def _calculation(self, size: Dim) -> int:
        found: dict[Expr, int] = {}
        for node in walk(root := as_expr(size)):
            if not (node.dtype in (float32, float64) or node.dtype.kind in ("int", "bool")):
                raise _Inexpressible
            if isinstance(node, Const) and node not in self._fixed:
                word = struct.unpack("q", struct.pack("d", node.value))[0] if node.dtype.is_float() else int(node.value)
                self._fixed[node] = self._register(word)
            if isinstance(node, Call):
                result = self._call(node.op, node.args[-1].dtype, node.dtype, [found[arg] for arg in node.args])
                found[node] = self._fitted(result, node.dtype)
            else:
                found[node] = self._fixed[node]
        return found[root]

    def _fitted(self, register: int, dtype: DataType) -> int:
        """Registers hold int64 and float64, and narrower types are rounded or wrapped after each operation."""
        if dtype.kind == "int" and dtype is not int64:
            return self._apply("wrap", register, self._value(64 - 8 * dtype.nbytes))
        return self._apply("narrow", register) if dtype is float32 else register

    def _call(self, op: str, given: DataType, result: DataType, args: list[int]) -> int:
        prefix, zero = "f" * given.is_float(), self._value(0)  # which is 0.0 too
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

    def _block(self, block: program.Block) -> None:
        for instruction in block:
            self.origins.append((len(self._words), instruction))
            self._instruction(instruction)

    def _land(self, jump: int) -> None:
        self._words[jump + 1] = len(self._words)

    def _instruction(self, instruction: program.Instruction) -> None:
        match instruction:
            case program.Launch(number):
                self._launches[self._emit("kernel", 0, 0, 0, number)] = number
                self._words += [0] * _most_arguments(self._plan.steps[number])
            case program.Let(symbols, values):
                results = [self._apply("move", self._value(value)) for value in values]
                for symbol, result in zip(symbols, results, strict=True):
                    self._emit("move", self._fixed[symbol], result)
            case program.Read(symbols, buffer):
                for element, symbol in enumerate(symbols):
                    self._emit("read", self._fixed[symbol], buffer, element)
            case program.Check(guard):
                self._emit("check", self._value(guard.condition))
            case program.Allocate(buffer, nbytes):
                self._emit("allocate", buffer, self._value(nbytes))
            case program.Append(buffer, stack, index, nbytes):
                self._emit("append", buffer, stack, self._value(as_expr(index) * nbytes), self._value(nbytes))
            case program.Swap(first, second):
                self._emit("swap", first, second)
            case program.If(condition, then, otherwise):
                skip = self._emit("unless", 0, self._value(condition))
                self._block(then)
                leave = self._emit("jump")
                self._land(skip)
                self._block(otherwise)
                self._land(leave)
            case program.While(condition, body):
                top = len(self._words)
                leave = self._emit("unless", 0, self._value(condition))
                self._block(body)
                self.origins.append((len(self._words), instruction))
                self._poll()
                self._emit("jump", top)
                self._land(leave)
            case program.HostCall():
                self._emit("call")

    def _poll(self) -> None:
        if self._can_poll:
            self._emit("poll")
            return
        self._emit("add", trips := self._register(), trips, self._value(1))
        skip = self._emit("unless", 0, self._apply("eq", self._apply("wrap", trips, self._value(58)), self._value(0)))
        self._emit("call")  # every 64th trip
        self._land(skip)


def _most_arguments(step: Step) -> int:
    """Room for any alternative, so that no position in the table depends on the choices. Spare sizes do no harm."""
    return max([len(step.buffers + step.sizes), *(len(each.buffers + each.sizes) for each in step.alternatives)])
