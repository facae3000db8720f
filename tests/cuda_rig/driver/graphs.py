"""Graphs, made by stream capture or from kernel nodes."""

import ctypes
import threading

from attrs import frozen

from .calls import Int, Out, Pointer, Size, Unsigned, current, destroy, entry, look_up, new_handle, require, thread
from .kernels import kernel_run
from .streams import RELAXED, Capture, Stream, Work, captures, enqueue, latest_first, stream_of


@frozen
class Graph:
    nodes: list[Work]


@frozen
class Executable:
    """`actions` has what each node of the graph does here. They start as the graph's own."""

    graph: int
    actions: dict[Work, object]


class KernelNodeParameters(ctypes.Structure):
    _fields_ = (
        ("function", Pointer),
        ("grid", Unsigned * 3),
        ("block", Unsigned * 3),
        ("shared", Unsigned),
        ("arguments", Out(Pointer)),
        ("extra", Pointer),
    )

    def run(self):
        grid, block = tuple(self.grid), tuple(self.block)
        return kernel_run(self.function, grid, block, self.shared, self.arguments, self.extra, current())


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
    graph[0] = new_handle(Graph(nodes))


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


@entry(needs="init")
def cuGraphCreate(graph: Out(Pointer), flags: Unsigned):
    require(flags == 0, "INVALID_VALUE", "the flags must be 0")
    graph[0] = new_handle(Graph([]))


@entry
def cuGraphAddKernelNode(
    node: Out(Pointer), graph: Pointer, after: Out(Pointer), count: Size, parameters: Out(KernelNodeParameters)
):
    """A node's handle is its address here, and is valid while its graph lives."""
    nodes = look_up(graph, Graph).nodes
    nodes.append(Work(parameters[0].run(), [_node(after[i], nodes) for i in range(count)], current()))
    node[0] = id(nodes[-1])


def _node(handle: int, nodes) -> Work:
    found = [node for node in nodes if id(node) == handle]
    require(found, "INVALID_VALUE", f"{handle:#x} is no node of this graph")
    return found[0]


@entry
def cuGraphExecKernelNodeSetParams(handle: Pointer, node: Pointer, parameters: Out(KernelNodeParameters)):
    executable = look_up(handle, Executable)
    executable.actions[_node(node, look_up(executable.graph, Graph).nodes)] = parameters[0].run()


@entry
def cuGraphInstantiateWithFlags(executable: Out(Pointer), graph: Pointer, flags: Pointer):
    require(flags == 0, "NOT_SUPPORTED", "the rig knows no flags of instantiation")
    executable[0] = new_handle(
        Executable(graph, {node: node.action for node in latest_first(look_up(graph, Graph).nodes) if node.action})
    )


@entry(needs="init")
def cuGraphLaunch(executable: Pointer, handle: Pointer):
    actions, stream = list(look_up(executable, Executable).actions.values()), stream_of(handle)
    if stream.capture:
        stream.capture.refuse("STREAM_CAPTURE_UNSUPPORTED", "a graph cannot be launched into a capture")
    enqueue(stream, lambda: [action() for action in actions])


@entry(needs="init")
def cuGraphDestroy(graph: Pointer):
    destroy(graph, Graph)


@entry(needs="init")
def cuGraphExecDestroy(executable: Pointer):
    destroy(executable, Executable)
