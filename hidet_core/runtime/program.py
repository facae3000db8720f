"""When a plan's steps run: the instructions that launch, branch, loop, read sizes from data, and find memory.

Buffers and steps are given by their positions in the plan. A buffer whose size is not known on entry has a *block* of
its own, which is allocated on demand and kept for the next run. `sources` are the model's nodes to name if the
instruction fails.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from ctypes import Array, c_double, c_int64, c_void_p
from enum import IntEnum
from typing import Any, Protocol, TypeAlias

from attrs import evolve, field, frozen

from hidet_core.ir.expr import Dim, Expr, Symbol
from hidet_core.ir.guards import Guard
from hidet_core.runtime.signature import TensorSpec

__all__ = [
    "DRAWS",
    "ENTROPY",
    "Allocate",
    "Append",
    "Block",
    "Check",
    "HostCall",
    "If",
    "Instruction",
    "Launch",
    "Let",
    "Machine",
    "Program",
    "Read",
    "Stop",
    "Swap",
    "While",
    "instructions",
]

# The random seed, which each run is given as it is given the thread count: a count that no earlier run of the graph
# has reached, and a number that nobody can foresee.
DRAWS, ENTROPY = Symbol("<draws>"), Symbol("<entropy>")


@frozen
class Launch:
    """Run the plan's step at this position."""

    step: int


@frozen(eq=False)
class Let:
    """Evaluate all of `values`, and then give them to `symbols`."""

    symbols: tuple[Symbol, ...]
    values: tuple[Dim, ...]
    sources: tuple[str, ...] = ()


@frozen(eq=False)
class Read:
    """Give `symbols` the int64 elements of `buffer`. A negative one fails."""

    symbols: tuple[Symbol, ...]
    buffer: int
    sources: tuple[str, ...] = ()


@frozen(eq=False)
class Check:
    """Fail unless the guard holds."""

    guard: Guard


@frozen(eq=False)
class Allocate:
    """Make the block of `buffer` hold `nbytes`. What it held is lost, and one that is far too large is replaced."""

    buffer: int
    nbytes: Dim
    sources: tuple[str, ...] = ()


@frozen(eq=False)
class Append:
    """Point `buffer` at row number `index` in the block of `stack`, which grows and keeps its earlier rows."""

    buffer: int
    stack: int
    index: Dim
    nbytes: Dim
    sources: tuple[str, ...] = ()


@frozen
class Swap:
    """Exchange two buffers' blocks."""

    first: int
    second: int


@frozen(eq=False)
class If:
    """Run one of two blocks of instructions."""

    condition: Expr
    then: "Block"
    otherwise: "Block"
    sources: tuple[str, ...] = ()


@frozen(eq=False)
class While:
    """Repeat `body` for as long as `condition` holds."""

    condition: Expr
    body: "Block"
    sources: tuple[str, ...] = ()


@frozen(eq=False)
class HostCall:
    """Call the `HostFunction` of this `name`. Its `inputs` and then its `outputs` lie in `buffers`."""

    name: str
    buffers: tuple[int, ...]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    attributes: Mapping[str, Any] = field(factory=dict)
    sources: tuple[str, ...] = ()


Instruction: TypeAlias = Launch | Let | Read | Check | Allocate | Append | Swap | If | While | HostCall
Block: TypeAlias = tuple[Instruction, ...]


@frozen
class Program:
    """`symbols` are those that it assigns. They follow the signature's among the plan's."""

    symbols: tuple[Symbol, ...]
    body: Block

    @staticmethod
    def of_launches(count: int, symbols: tuple[Symbol, ...] = ()) -> "Program":
        """The program that runs so many steps once each, in order."""
        return Program(symbols, tuple(map(Launch, range(count))))

    @property
    def is_straight_line(self) -> bool:
        """Whether it does nothing but launch each step once, in order."""
        return self.body == tuple(map(Launch, range(len(self.body))))

    @property
    def blocks(self) -> dict[int, list[Dim]]:
        """The buffers that have blocks, each with the sizes that `Allocate` asks of it."""
        found: dict[int, list[Dim]] = {}
        for each in instructions(self.body):
            if isinstance(each, Allocate):
                found.setdefault(each.buffer, []).append(each.nbytes)
            elif isinstance(each, Append):
                found.setdefault(each.stack, [])
        return found

    def transform(self, change: Callable[[Instruction], Iterable[Instruction]]) -> "Program":
        """The program with each instruction replaced by those that `change` gives, the innermost first."""

        def inside(each: Instruction) -> Instruction:
            if isinstance(each, If):
                return evolve(each, then=block(each.then), otherwise=block(each.otherwise))
            return evolve(each, body=block(each.body)) if isinstance(each, While) else each

        def block(body: Block) -> Block:
            return tuple(new for each in body for new in change(inside(each)))

        return evolve(self, body=block(self.body))


def instructions(block: Block) -> Iterator[Instruction]:
    """Those of `block`, and of every block inside it."""
    for instruction in block:
        yield instruction
        if isinstance(instruction, If):
            yield from instructions(instruction.then + instruction.otherwise)
        elif isinstance(instruction, While):
            yield from instructions(instruction.body)


class Stop(IntEnum):
    """Why a machine has stopped, if it is not for a kernel's `Failure`."""

    REFUSED = 65  # a `Check` does not hold, or a `Read` has met a negative number
    TOO_LARGE = 66  # a size overflows, or its memory cannot be had


class Machine(Protocol):
    """The state of one run at a time: the address of each buffer, the value of each symbol, and the blocks."""

    addresses: "Array[c_void_p]"
    sizes: "Array[c_int64]"

    def choose(self, choices: tuple[int, ...]) -> None:
        """From now on, run these of the steps' alternatives. It is called before the first run."""

    def run(
        self, seconds: "Array[c_double] | None", call_host: "Callable[[Machine, HostCall], None]"
    ) -> tuple[Instruction, int] | None:
        """Run the program, adding each step's time to `seconds`. It returns None, or what failed and why."""
