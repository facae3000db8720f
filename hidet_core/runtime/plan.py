"""A Plan: everything that one run does, as plain data."""

from collections.abc import Mapping
from ctypes import Array, c_double, c_int64, c_void_p
from pathlib import Path
from typing import Protocol

from attrs import field, frozen

from hidet_core.ir.expr import Dim, Symbol
from hidet_core.runtime.signature import Signature, TensorSpec

# The number of threads in the run. Schedules use it to split work and to size per-thread memory.
THREADS = Symbol("<threads>")


@frozen
class Step:
    """One launch of the library's kernel number `kernel`.

    `buffers` and `sizes` are its arguments, as positions in the plan's buffers and symbols. `provider` is the
    plugin whose schedule it runs, and `sources` are the model's nodes in it. `inputs` and `outputs` describe the first
    of its buffers, and `flops` counts its arithmetic as the operator's definition would do it.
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


@frozen
class Plan:
    """Buffers are numbered in this order: inputs, outputs, weights, then the slots of the workspace.

    A slot holds several tensors in turn and is as large as the largest, so each lists their sizes in bytes.
    `donated` maps an output to the input whose memory it overwrites.
    """

    signature: Signature
    slots: tuple[tuple[Dim, ...], ...]
    steps: tuple[Step, ...]
    donated: Mapping[int, int]

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        return THREADS, *self.signature.symbols


class Launcher(Protocol):
    """Runs all the steps of one plan, given the address of each buffer and the value of each symbol.

    It returns None, or the position of the step that failed and its `Failure`. If `seconds` is given, it receives
    the duration of each step. Several threads may call at once.
    """

    def __call__(
        self, addresses: "Array[c_void_p]", sizes: "Array[c_int64]", seconds: "Array[c_double] | None"
    ) -> tuple[int, int] | None: ...


class Library(Protocol):
    """Compiled kernels, numbered as they were given to the back end. `folder` has their source and build commands.

    One that can be saved also has a method `binary()`, which gives a `Binary`.
    """

    @property
    def folder(self) -> Path: ...

    def launcher(self, plan: Plan) -> Launcher: ...
