"""What a plan does besides launching each of its steps once: choose, repeat, learn sizes from data, find memory.

Buffers and steps are given by their positions in the plan. Every buffer but the inputs, the weights and the outputs
of known shape has a *block* of its own, which grows on demand and is kept for the next run. `sources` are the
model's nodes to name if the instruction fails.
"""

from collections.abc import Iterator, Mapping
from ctypes import Array, c_double, c_int64, c_void_p
from enum import IntEnum
from typing import Any, Protocol, TypeAlias

from attrs import field, frozen

from hidet_core.ir.expr import Dim, Expr, Symbol
from hidet_core.ir.guards import Guard
from hidet_core.runtime.signature import TensorSpec

__all__ = [
    "NEEDS_PROGRAM",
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

# At the start of a run, a count that no earlier run of the graph has reached; and a number that nobody can foresee.
DRAWS, ENTROPY = Symbol("<draws>"), Symbol("<entropy>")

# For messages.
NEEDS_PROGRAM = "control flow, random numbers, host calls or sizes that its data decides"


@frozen
class Launch:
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
    guard: Guard


@frozen(eq=False)
class Allocate:
    """Make the block of `buffer` hold `nbytes`. What it held is lost."""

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
    condition: Expr
    then: "Block"
    otherwise: "Block"
    sources: tuple[str, ...] = ()


@frozen(eq=False)
class While:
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


@frozen(eq=False)
class Program:
    """`symbols` are those that it assigns. They follow the signature's among the plan's."""

    symbols: tuple[Symbol, ...]
    body: Block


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

    CALL = 64
    REFUSED = 65  # a `Check` does not hold, or a `Read` has met a negative number
    TOO_LARGE = 66  # a size overflows, or its memory cannot be had


class Machine(Protocol):
    """The state of one run at a time: the address of each buffer, the value of each symbol, and the blocks."""

    addresses: "Array[c_void_p]"
    sizes: "Array[c_int64]"

    def run(self, seconds: "Array[c_double] | None") -> Iterator[tuple[Instruction, int]]:
        """Run the program, adding each step's time to `seconds`. It pauses to give an instruction and a status.

        It is resumed after `Stop.CALL`, and after no other.
        """
