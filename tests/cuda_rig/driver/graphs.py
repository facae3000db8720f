"""Stream capture, and the graphs that it makes."""

import threading

from attrs import frozen

from .calls import Context, Int, Out, Pointer, Size, destroy, entry, look_up, new_handle, require, thread
from .streams import RELAXED, Capture, Stream, Work, captures, enqueue, latest_first, stream_of


@frozen
class Graph:
    context: Context
    nodes: list[Work]


@frozen
class Executable:
    graph: Graph


@entry(needs="init")
def cuStreamBeginCapture(handle: Pointer, mode: Int):
    stream = stream_of(handle)
    require(not stream.is_legacy, "STREAM_CAPTURE_UNSUPPORTED", "the default stream cannot be captured")
    require(not stream.capture, "ILLEGAL_STATE", "the stream is capturing already")
    captures.append(Capture(stream, mode, tails={stream: []}))


@entry(needs="init")
def cuStreamEndCapture(handle: Pointer, graph: Out(Pointer)):
    stream = stream_of(handle)
    capture, graph[0] = stream.capture, 0
    require(capture, "ILLEGAL_STATE", "the stream is not capturing")
    require(capture.origin is stream, "STREAM_CAPTURE_UNMATCHED", "the capture began on another stream")
    own = capture.mode == RELAXED or capture.thread == threading.get_ident()
    require(own, "STREAM_CAPTURE_WRONG_THREAD", "the capture began on another thread")
    captures.remove(capture)
    require(not capture.invalid, "STREAM_CAPTURE_INVALIDATED", "an earlier error has ended this capture")
    nodes = [work for work in latest_first(capture.tails[stream]) if work.action]
    joined = len(nodes) == sum(bool(work.action) for work in capture.nodes)
    require(joined, "STREAM_CAPTURE_UNJOINED", "a stream that joined the capture was never waited for")
    graph[0] = new_handle(Graph(stream.context, nodes))


@entry(needs="init")
def cuStreamIsCapturing(handle: Pointer, status: Out(Int)):
    capture = look_up(handle, Stream).capture if handle > 2 else None
    status[0] = 1 + capture.invalid if capture else 0


@entry(needs="init")
def cuThreadExchangeStreamCaptureMode(mode: Out(Int)):
    thread.capture_mode, mode[0] = mode[0], thread.capture_mode


@entry(needs="init")
def cuGraphGetNodes(graph: Pointer, nodes: Pointer, count: Out(Size)):
    require(not nodes, "NOT_SUPPORTED", "the rig only counts the nodes of a graph")
    count[0] = len(look_up(graph, Graph).nodes)


@entry
def cuGraphInstantiateWithFlags(executable: Out(Pointer), graph: Pointer, flags: Pointer):
    require(flags == 0, "NOT_SUPPORTED", "the rig knows no flags of instantiation")
    executable[0] = new_handle(Executable(look_up(graph, Graph)))


@entry(needs="init")
def cuGraphLaunch(executable: Pointer, handle: Pointer):
    graph, stream = look_up(executable, Executable).graph, stream_of(handle)
    if stream.capture:
        stream.capture.refuse("STREAM_CAPTURE_UNSUPPORTED", "a graph cannot be launched into a capture")
    enqueue(stream, lambda: [node.action() for node in graph.nodes])


@entry(needs="init")
def cuGraphDestroy(graph: Pointer):
    destroy(graph, Graph)


@entry(needs="init")
def cuGraphExecDestroy(executable: Pointer):
    destroy(executable, Executable)
