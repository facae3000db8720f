"""Streams and events. Work is a graph of dependencies, and none of it runs until something waits for it.

A wait runs only what it depends on, and the latest such work first, so an order that was never asked for is not kept.
"""

import contextlib
import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Iterable

from attrs import Factory, define
from cuda.bindings.driver import CUresult

from tests.cuda_rig.simulator.launch import KernelFaultError

from .calls import (
    Context,
    DriverError,
    Int,
    Out,
    Pointer,
    Unsigned,
    as_driver_error,
    current,
    destroy,
    entry,
    every,
    exclusively,
    healthy,
    look_up,
    new_handle,
    require,
    state,
    thread,
)

GLOBAL, THREAD_LOCAL, RELAXED = range(3)
_NON_BLOCKING, _DISABLE_TIMING = 1, 2
_NOT_READY = int(CUresult.CUDA_ERROR_NOT_READY)


@define(eq=False)
class Work:
    action: Callable[[], object] | None
    after: list["Work"]
    context: Context
    number: int = Factory(itertools.count().__next__)
    finished: int | None = None  # the clock at that time
    polled: bool = False


@define(eq=False)
class Capture:
    origin: "Stream"
    mode: int
    thread: int = Factory(threading.get_ident)
    nodes: list[Work] = Factory(list)
    tails: dict["Stream", list[Work]] = Factory(dict)  # of each stream that takes part
    invalid: bool = False

    def refuse(self, status: str, message: str):
        self.invalid = True
        raise DriverError(status, message)


@define(eq=False)
class Stream:
    context: Context
    flags: int = 0
    is_legacy: bool = False
    last: Work | None = None

    @property
    def capture(self) -> Capture | None:
        return next((capture for capture in captures if self in capture.tails), None)


@define(eq=False)
class Event:
    context: Context
    flags: int
    work: Work | None = None
    capture: Capture | None = None


captures: list[Capture] = []
_pending: set[Work] = set()


@functools.cache
def _legacy(context: Context) -> Stream:
    return Stream(context, is_legacy=True)


def stream_of(handle: int) -> Stream:
    require(handle != 2, "NOT_SUPPORTED", "the rig has no per-thread default stream")
    stream = _legacy(current()) if handle in (0, 1) else look_up(handle, Stream)
    healthy(stream.context)
    if stream.is_legacy:
        for capture in captures:
            if any(not other.flags & _NON_BLOCKING and other.context is stream.context for other in capture.tails):
                capture.refuse("STREAM_CAPTURE_IMPLICIT", "the default stream would wait for one that is capturing")
    return stream


def unsafe_during_capture() -> None:
    """Refuse a call that synchronises or allocates, if a capture's mode forbids this thread to make one."""
    for capture in captures if thread.capture_mode != RELAXED else ():
        own = capture.thread == threading.get_ident()
        if capture.mode != RELAXED if own else capture.mode == thread.capture_mode == GLOBAL:
            capture.refuse("STREAM_CAPTURE_UNSUPPORTED", "this call is not allowed while a stream is capturing")


def enqueue(stream: Stream, action: Callable[[], object] | None, after: Iterable[Work] = ()) -> Work:
    if capture := stream.capture:
        require(not capture.invalid, "STREAM_CAPTURE_INVALIDATED", "an earlier error has ended this capture")
        work = Work(action, [*capture.tails[stream], *after], stream.context)
        capture.nodes.append(work)
        capture.tails[stream] = [work]
        return work
    # The default stream and the blocking streams of its context wait for each other.
    others = [] if stream.flags & _NON_BLOCKING else [_legacy(stream.context)]
    if stream.is_legacy:
        others = [
            other for other in every(Stream) if other.context is stream.context and not other.flags & _NON_BLOCKING
        ]
    earlier = [*(other.last for other in (stream, *others)), *after]
    stream.last = Work(action, [work for work in earlier if work in _pending], stream.context)
    _pending.add(stream.last)
    return stream.last


def latest_first(goals: Iterable[Work]) -> list[Work]:
    """The unfinished work behind `goals`, in the valid order that is furthest from the one in which it was queued."""
    order, seen, stack = [], set(), [(work, False) for work in sorted(goals, key=lambda work: work.number)]
    while stack:
        work, ready = stack.pop()
        if ready:
            order.append(work)
        elif work not in seen and work.finished is None:
            seen.add(work)
            stack += [(work, True), *((earlier, False) for earlier in sorted(work.after, key=lambda work: work.number))]
    return order


def finish(*goals: Work) -> None:
    for work in latest_first(goals):
        try:
            if work.action and not work.context.fault:
                work.action()
        except KernelFaultError as fault:
            work.context.fault = as_driver_error(fault)
        except DriverError as error:
            work.context.fault = error
        state.clock += 1000
        work.finished, work.action, work.after = state.clock, None, []
        _pending.remove(work)
    for work in goals:
        healthy(work.context)


def finish_context(context: Context) -> None:
    finish(*(work for work in _pending if work.context is context))


def drain() -> None:
    with exclusively():
        finish(*_pending)


def recover() -> None:
    with exclusively():
        with contextlib.suppress(DriverError):
            finish(*_pending)
        for context in every(Context):
            context.fault = None
        captures.clear()
        state.last_fault = None


def _poll(work: Work | None) -> int:
    """Unfinished work is not ready when first asked about, and is run the second time, so that polling ends."""
    if work in _pending and not work.polled and any(earlier.action for earlier in latest_first([work])):
        work.polled = True
        return _NOT_READY
    finish(*filter(None, [work]))
    return 0


def _waitable(handle: int) -> Stream:
    stream = stream_of(handle)
    if stream.capture:
        stream.capture.refuse("STREAM_CAPTURE_UNSUPPORTED", "a stream that is capturing cannot be waited for")
    unsafe_during_capture()
    return stream


@entry
def cuCtxSynchronize():
    for capture in captures:
        if capture.origin.context is current():
            capture.refuse("STREAM_CAPTURE_UNSUPPORTED", "a stream of this context is capturing")
    finish_context(current())


@entry
def cuStreamCreate(stream: Out(Pointer), flags: Unsigned):
    require(flags <= _NON_BLOCKING, "INVALID_VALUE", f"unknown flags {flags}")
    stream[0] = new_handle(Stream(current(), flags))


@entry
def cuStreamCreateWithPriority(stream: Out(Pointer), flags: Unsigned, priority: Int):
    cuStreamCreate.function(stream, flags)


@entry(needs="init")
def cuStreamDestroy(handle: Pointer):
    stream = destroy(handle, Stream)
    if stream.last in _pending and not stream.flags & _NON_BLOCKING:  # the default stream still waits for its work
        enqueue(_legacy(stream.context), None, [stream.last])


@entry(needs="init")
def cuStreamGetFlags(stream: Pointer, flags: Out(Unsigned)):
    flags[0] = stream_of(stream).flags


@entry(needs="init")
def cuStreamSynchronize(stream: Pointer):
    finish(enqueue(_waitable(stream), None))


@entry(needs="init")
def cuStreamQuery(stream: Pointer):
    return _poll(_waitable(stream).last)


@entry(needs="init")
def cuStreamWaitEvent(stream_handle: Pointer, event_handle: Pointer, flags: Unsigned):
    stream, event = stream_of(stream_handle), look_up(event_handle, Event)
    require(flags == 0, "NOT_SUPPORTED", "the rig has no external events")
    if event.capture:
        require(event.capture in captures, "INVALID_VALUE", "the event was recorded in a capture that has ended")
        if stream.is_legacy:
            event.capture.refuse("STREAM_CAPTURE_IMPLICIT", "the default stream cannot join a capture")
        if stream.capture not in (None, event.capture):
            stream.capture.refuse("STREAM_CAPTURE_MERGE", "the event belongs to another capture")
        event.capture.tails.setdefault(stream, [])
    elif stream.capture and event.work:
        stream.capture.refuse("STREAM_CAPTURE_ISOLATION", "a capture cannot wait for work outside it")
    enqueue(stream, None, filter(None, [event.work]))


@entry
def cuEventCreate(event: Out(Pointer), flags: Unsigned):
    event[0] = new_handle(Event(current(), flags))


@entry(needs="init")
def cuEventDestroy(event: Pointer):
    destroy(event, Event)


@entry(needs="init")
def cuEventRecord(event_handle: Pointer, stream_handle: Pointer):
    stream, event = stream_of(stream_handle), look_up(event_handle, Event)
    require(event.context is stream.context, "INVALID_HANDLE", "the event and the stream are of different contexts")
    event.work, event.capture = enqueue(stream, None), stream.capture


def _recorded(handle: int) -> Work | None:
    event = look_up(handle, Event)
    healthy(event.context)
    if event.capture:
        event.capture.refuse("CAPTURED_EVENT", "the event was recorded during a capture")
    unsafe_during_capture()
    return event.work


@entry(needs="init")
def cuEventQuery(event: Pointer):
    return _poll(_recorded(event))


@entry(needs="init")
def cuEventSynchronize(event: Pointer):
    finish(*filter(None, [_recorded(event)]))


@entry(needs="init")
def cuEventElapsedTime(milliseconds: Out(ctypes.c_float), start: Pointer, end: Pointer):
    first, last = _recorded(start), _recorded(end)
    timed = not (look_up(start, Event).flags | look_up(end, Event).flags) & _DISABLE_TIMING
    require(first and last and timed, "INVALID_HANDLE", "both events must be recorded, with timing")
    if first in _pending or last in _pending:
        return _NOT_READY
    milliseconds[0] = (last.finished - first.finished) / 1e6
    return 0
