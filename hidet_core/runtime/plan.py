"""A Plan: everything that one run does, as plain data."""

from collections.abc import Iterable, Mapping, Sequence
from ctypes import Array, c_double, c_int64, c_void_p
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from attrs import Factory, evolve, field, frozen

from hidet_core.errors import HidetError, HidetValueError
from hidet_core.ir.evaluate import failure_error
from hidet_core.ir.expr import Dim, Symbol
from hidet_core.runtime.program import If, Launch, Program, Read, While, instructions
from hidet_core.runtime.signature import Signature, TensorSpec, name_sources

# The number of threads in the run. Schedules use it to split work and to size per-thread memory.
THREADS = Symbol("<threads>")

# The kernel number of a step that calls a library.
NO_KERNEL = -1

Knobs: TypeAlias = Mapping[str, bool | int | float | str]
# For each of a signature's symbols, the power of two to which its value rounds up.
Bucket: TypeAlias = tuple[int, ...]
# For each step, 0 to run it as it is, or n to run its n-th alternative.
Choices: TypeAlias = tuple[int, ...]


def bucket_of(sizes: Iterable[int]) -> Bucket:
    """Each size rounded up to a power of two; 0 stays 0."""
    return tuple(size and 1 << (size - 1).bit_length() for size in sizes)


@frozen
class Alternative:
    """Another kernel for a step, with that step's fields. An `exact` one gave bit-identical output in every check."""

    provider: str
    schedule: str
    knobs: Knobs = field(hash=False)
    kernel: int = field(repr=False)
    buffers: tuple[int, ...] = field(repr=False)
    sizes: tuple[int, ...] = field(repr=False)
    exact: bool


@frozen
class ExternalOperand:
    """The step's buffer at the position `buffer`, which holds a tensor's axes in `order`. A weight is `constant`."""

    buffer: int
    order: tuple[int, ...]
    constant: bool


@frozen
class ExternalCall:
    """What a step asks of the pattern table `library`: the `operators`, by name and attributes, on these operands."""

    library: str
    operators: tuple[tuple[str, Mapping[str, Any]], ...] = field(hash=False)
    main: int
    inputs: tuple[ExternalOperand, ...]
    outputs: tuple[ExternalOperand, ...]


@frozen
class Declined:
    """A match of the row `composite`, on the model's nodes `sources`, that was left to other kernels."""

    composite: str
    sources: tuple[str, ...]
    reason: str


@frozen
class Step:
    """One launch of the library's kernel number `kernel`; or, if it has a `call`, of the composite `name`.

    `buffers` and `sizes` are its arguments, as positions in the plan's buffers and symbols. `provider` is the
    plugin whose schedule it runs, and `sources` are the model's nodes in it. `inputs` and `outputs` describe the first
    of its buffers, and `flops` counts its arithmetic as the operator's definition would do it.

    `knobs` are what the tuner chose for the `schedule`, and at some sizes a run may use one of `alternatives` instead.
    One that works `in_place` changes only a part of its output, and keeps what it finds in the rest.
    """

    name: str
    provider: str
    sources: tuple[str, ...]
    kernel: int = field(repr=False)
    buffers: tuple[int, ...] = field(repr=False)
    sizes: tuple[int, ...] = field(repr=False)
    inputs: tuple[TensorSpec, ...] = field(default=(), repr=False)
    outputs: tuple[TensorSpec, ...] = field(default=(), repr=False)
    flops: Dim = field(default=0, repr=False)
    schedule: str = field(default="", repr=False)
    knobs: Knobs = field(factory=dict, hash=False)
    alternatives: tuple[Alternative, ...] = field(default=(), repr=False)
    in_place: bool = field(default=False, repr=False)
    call: ExternalCall | None = field(default=None, repr=False)

    def choose(self, choice: int) -> "Step":
        """This step or one of its alternatives, with none left."""
        chosen = self.alternatives[choice - 1] if choice else self
        shared = ("provider", "schedule", "knobs", "kernel", "buffers", "sizes")
        return evolve(self, alternatives=(), **{name: getattr(chosen, name) for name in shared})

    def error(self, failure: int) -> HidetError:
        """The exception for a `Failure` in this step."""
        return failure_error(failure, name_sources(self.sources, f"the kernel {self.name}"))


@frozen
class Plan:
    """Buffers are numbered in this order: inputs, outputs, weights, then the slots of the workspace.

    A slot holds several tensors in turn and is as large as the largest, so each lists their sizes in bytes; one whose
    size is not known on entry lists 0, and gets a block from the `program`. That says when each step runs: by default
    once, in order. `donated` maps an output to the input whose memory it overwrites. `table` has the tuner's choices
    among the steps' alternatives. The slots suit any choice, and whoever launches the steps as they are may ignore it.
    """

    signature: Signature
    slots: tuple[tuple[Dim, ...], ...]
    steps: tuple[Step, ...]
    donated: Mapping[int, int]
    table: Mapping[Bucket, Choices] = field(factory=dict)
    program: Program = Factory(lambda self: Program.of_launches(len(self.steps)), takes_self=True)

    def __attrs_post_init__(self) -> None:
        launched = {each.step for each in instructions(self.program.body) if isinstance(each, Launch)}
        if launched != set(range(len(self.steps))):
            raise HidetValueError(f"a plan has {len(self.steps)} steps, but its program launches {sorted(launched)}")

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        """The sizes of a run, in the order by which steps refer to them."""
        return THREADS, *self.signature.symbols, *self.program.symbols

    @property
    def has_fixed_work(self) -> bool:
        """Whether each step runs once, on sizes that the input shapes decide."""
        return not any(isinstance(each, Read | If | While) for each in self.program.body)

    @property
    def defaults(self) -> Choices:
        """The choice of each step's default kernel."""
        return (0,) * len(self.steps)

    def choose(self, choices: Choices) -> "Plan":
        """The plan that makes these choices at every size."""
        steps = tuple(step.choose(choice) for step, choice in zip(self.steps, choices, strict=True))
        return evolve(self, steps=steps, table={})

    def of_steps(self, steps: Sequence[Step]) -> "Plan":
        """The straight-line plan of these steps, over the same buffers and symbols."""
        return evolve(self, steps=tuple(steps), table={}, program=Program.of_launches(len(steps), self.program.symbols))


class Launcher(Protocol):
    """Runs the steps of a straight-line plan, given the address of each buffer and the value of each symbol.

    It returns None, or the position of the step that failed and its `Failure`. If `seconds` is given, it receives
    the duration of each step. Several threads may call at once.
    """

    def __call__(
        self, addresses: "Array[c_void_p]", sizes: "Array[c_int64]", seconds: "Array[c_double] | None"
    ) -> tuple[int, int] | None: ...


class Library(Protocol):
    """Compiled kernels, numbered as they were given to the back end. `folder` has their source and build commands.

    One that can be saved also has a method `binary()`, which gives a `Binary`. One that runs programs itself has
    `interpreter(plan)`, which gives None or a function from the number of buffers to a new `program.Machine`.
    """

    @property
    def folder(self) -> Path:
        """Where the kernels' source is."""

    def launcher(self, plan: Plan) -> Launcher:
        """A function that runs the steps of `plan`, and that several threads may call at once."""
