"""What every driver call shares: the C signature, statuses, handles, the current context."""

import contextlib
import ctypes
import gc
import inspect
import itertools
import os
import sys
import threading
import traceback

from attrs import Factory, define
from cuda.bindings.driver import CUresult

from tests.cuda_rig.simulator.launch import KernelFaultError

# The annotations of an entry point are C types. Out(...) is a pointer to a result.
Int, Unsigned, Size, Pointer, Text = ctypes.c_int, ctypes.c_uint, ctypes.c_size_t, ctypes.c_uint64, ctypes.c_char_p
Out = ctypes.POINTER


class DriverError(Exception):
    def __init__(self, status: str, message: str) -> None:
        super().__init__(message)
        self.status = getattr(CUresult, f"CUDA_ERROR_{status}")


def require(condition, status: str, message: str) -> None:
    if not condition:
        raise DriverError(status, message)


@define(eq=False)
class Context:
    device: int
    retained: int = 0
    fault: DriverError | None = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.contexts = []  # a stack of handles
        self.capture_mode = 0


@define
class State:
    process: int | None = None  # the one that called cuInit
    objects: dict = Factory(dict)
    last_fault: str | None = None
    profiles: list = Factory(list)
    clock: int = 0  # counts the work done, in place of nanoseconds


state, thread = State(), _Thread()
lock = threading.RLock()
_handles = itertools.count(0x1000, 0x10)


def new_handle(thing) -> int:
    handle = next(_handles)
    state.objects[handle] = thing
    return handle


def look_up(handle: int, kind: type):
    thing = state.objects.get(handle)
    require(isinstance(thing, kind), "INVALID_HANDLE", f"{handle:#x} is not a live {kind.__name__.lower()}")
    return thing


def destroy(handle: int, kind: type):
    look_up(handle, kind)
    return state.objects.pop(handle)


def every(kind: type) -> list:
    return [thing for thing in state.objects.values() if isinstance(thing, kind)]


def healthy(context: Context) -> Context:
    if context.fault:
        raise context.fault.with_traceback(None)
    return context


def current() -> Context:
    require(thread.contexts, "INVALID_CONTEXT", "this thread has no current context")
    context = look_up(thread.contexts[-1], Context)
    require(context.retained, "CONTEXT_IS_DESTROYED", "the current context has been released")
    return healthy(context)


def as_driver_error(fault: KernelFaultError) -> DriverError:
    status, message = fault.args
    return DriverError(CUresult(status).name.removeprefix("CUDA_ERROR_"), message)


@contextlib.contextmanager
def exclusively():
    """One call at a time, with no collection inside it: a finaliser could call the driver again."""
    with lock:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


class EntryPoint:
    """A driver function. It fails by raising DriverError, and may return a status that is no failure."""

    def __init__(self, function, needs: str) -> None:
        self.function, self.needs = function, needs
        self.types = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]

    def address(self) -> int:
        def call(*arguments, finalizing=sys.is_finalizing):
            return 0 if finalizing() else self._call(arguments)

        callback = ctypes.CFUNCTYPE(ctypes.c_int, *self.types)(call)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))  # callers keep the address to the very end
        return ctypes.cast(callback, ctypes.c_void_p).value

    def _call(self, arguments) -> int:
        try:
            with exclusively():
                if self.needs != "nothing":
                    require(state.process == os.getpid(), "NOT_INITIALIZED", "this process has not called cuInit")
                if self.needs == "context":
                    current()
                return self.function(*arguments) or 0
        except DriverError as error:
            message = f"{self.function.__name__}: {error}"
            if str(error) not in (state.last_fault or ""):
                print(f"cuda_rig: {error.status.name} in {message}", file=sys.stderr)
            state.last_fault = message
            return int(error.status)
        except BaseException:  # a mistake of the rig's own; ctypes would return an arbitrary status
            state.last_fault = traceback.format_exc()
            print(state.last_fault, file=sys.stderr)
            return int(CUresult.CUDA_ERROR_UNKNOWN)


def entry(function=None, *, needs="context"):
    """Make a driver function, which needs a current "context", only "init", or "nothing"."""
    return EntryPoint(function, needs) if function else lambda function: EntryPoint(function, needs)
