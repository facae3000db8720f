"""A plan's library steps, as the structures that support/call.c runs."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from ctypes import POINTER, Array, c_double, c_float, c_int32, c_int64, c_void_p
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from cachetools import LRUCache

from hidet_core import Device, PluginError
from hidet_core.runtime import Plan, Step
from hidet_cpu.openmp import on_borrowed_threads, openmp_of
from hidet_offload import Invocation, LibraryCalls, Operand, Workspace

_INTEGERS, _REALS = 16, 8
_REMEMBERED_SHAPES = 64

# The sizes that a script is for, its words, and the invocations whose arguments they point to.
_Script: TypeAlias = "tuple[Array[c_int64], Array[c_int64], Sequence[Invocation]]"
_Lower = ctypes.CFUNCTYPE(c_int32, POINTER(c_int64), POINTER(c_int64))


class _Call(ctypes.Structure):
    _fields_ = (
        ("lower", _Lower),
        ("num_sizes", c_int64),
        ("sizes", c_void_p),
        ("script", c_void_p),
        ("failed", c_int64),
        ("status", c_int64),
    )


def _integer(argument: Any, step: Step) -> int:
    match argument:
        case None | Operand():
            return 0
        case int() | np.integer():
            return int(argument)
        case Array() | ctypes.Structure():
            return ctypes.addressof(argument)
        case ctypes._SimpleCData() if isinstance(argument.value, int | None):
            return argument.value or 0
    if hasattr(argument, "_as_parameter_"):
        return _integer(argument._as_parameter_, step)
    raise PluginError(
        f"the lowering of {step.name} passes {argument!r}; expected an operand, an int, None, "
        "or a ctypes number, pointer, array or structure"
    )


def _words(invocation: Invocation, step: Step) -> list[int]:
    reals = [x for x in invocation.arguments if isinstance(x, c_float | c_double)]
    integers = [x for x in invocation.arguments if not isinstance(x, c_float | c_double)]
    if not invocation.is_native or len(integers) > _INTEGERS or len(reals) > _REALS:
        raise PluginError(
            f"on a CPU, the lowering of {step.name} must call ctypes functions, "
            f"with up to {_INTEGERS} integers and pointers and {_REALS} reals"
        )
    integers += [None] * (_INTEGERS - len(integers))
    return [
        ctypes.cast(invocation.function, c_void_p).value or 0,  # type: ignore[arg-type]
        invocation.has_status,
        *(_integer(x, step) for x in integers),
        *(x.buffer if isinstance(x, Operand) else -1 for x in integers),
        *struct.unpack(f"{_REALS}q", b"".join(bytes(x).ljust(8, b"\0") for x in reals).ljust(8 * _REALS, b"\0")),
    ]


class _Site:
    """One step's scripts. A library's objects are not for two threads at once, so each call in flight has its own."""

    def __init__(self, step: Step, lower: Callable[[Sequence[int], Sequence[int]], Sequence[Invocation]]) -> None:
        self._step, self._lower = step, lower
        self._scripts = LRUCache[tuple[int, ...], _Script](_REMEMBERED_SHAPES)
        self._invocations: Sequence[Invocation] = ()
        self._error: BaseException | None = None
        self.call = _Call(_Lower(self._switch), len(step.sizes))

    def _switch(self, buffers: Any, given: Any) -> bool:
        step, scripts, self.call.script = self._step, self._scripts, None
        try:
            if (found := scripts.get(sizes := tuple(given[: len(step.sizes)]))) is None:
                invocations = self._lower(buffers[: len(step.buffers)], sizes)
                words = [word for invocation in invocations for word in _words(invocation, step)] + [0]
                found = (c_int64 * len(sizes))(*sizes), (c_int64 * len(words))(*words), invocations
            scripts[sizes], self._invocations = found, found[2]
            self.call.sizes, self.call.script = ctypes.addressof(found[0]), ctypes.addressof(found[1])
        except BaseException as error:  # it cannot pass through C, and is raised once the run has returned
            self._error = error
        return self._error is None

    def check(self) -> None:
        error, status, self._error, self.call.status = self._error, self.call.status, None, 0
        if error is not None:
            raise error
        if status:
            raise self._invocations[self.call.failed].error(self._step, status)


class Sites:
    """The library steps of one call in flight."""

    def __init__(self, plan: Plan, calls: LibraryCalls, runtime: ctypes.CDLL) -> None:
        workspace = Workspace(Device("cpu"))
        self._sites = {
            position: _Site(step, partial(calls.lower, position, workspace=workspace))
            for position, step in enumerate(plan.steps)
            if step.call
        }
        self._openmp = next(filter(None, map(openmp_of, calls.libraries.values())), None)
        self._runtime = runtime

    def entry(self, position: int) -> int:
        """The word that stands for the step in a table."""
        return -ctypes.addressof(self._sites[position].call)

    def around(self, run: Callable[..., int]) -> Callable[..., int]:
        """The runtime's function `run`, on the libraries' threads, and raising their errors."""
        if not self._sites:
            return run

        borrowing = on_borrowed_threads(run, self._runtime, self._openmp)

        def guarded(*arguments: Any) -> int:
            result: int = borrowing(*arguments)
            for site in self._sites.values() if result else ():
                site.check()
            return result

        return guarded
