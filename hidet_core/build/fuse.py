"""Fusion: decide which operators share a kernel. It goes by definitions alone, and knows no operator.

An *anchor* is an operator that needs a kernel of its own: it reduces, or a schedule claims it. The rest are
*injective*: each element is a plain expression, which can be evaluated wherever it is wanted.

1. Forwards, each anchor takes as its epilogue the injective ops that follow its elements one to one.
2. Backwards, each remaining injective op is inlined into its readers, or else starts a kernel of its own.

    x -> [ matmul -> add bias -> gelu ] -> [ cast -> softmax -> scale ] -> reshape
           anchor    epilogue                prologue anchor    epilogue    view
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from hidet_core.build.cluster import AnchorCluster, Cluster, InjectiveCluster, Nodes, is_trivial, task_of
from hidet_core.build.groups import Control, Part, View
from hidet_core.build.schedule import find_schedule
from hidet_core.graph.flow_graph import FlowGraph
from hidet_core.graph.operator import ControlOp, Operator
from hidet_core.graph.order import defining_outputs
from hidet_core.ir.target import Target
from hidet_core.tensor.tensor import Tensor


def _grow_epilogues(graph: FlowGraph, target: Target, nodes: Nodes) -> list[AnchorCluster]:
    clusters: list[AnchorCluster | None] = []  # None stands for an operator of the plan's program
    definitions = defining_outputs(graph.nodes)
    # The last anchor on which each tensor depends. An operator may join only that one's cluster, and only if what
    # else it reads depends on earlier anchors alone; so clusters can never wait for each other.
    latest: defaultdict[Tensor, int] = defaultdict(lambda: -1)
    for op in graph.nodes:
        after = [*op.inputs, *(definitions[symbol] for symbol in op.data_dependent_dims if symbol in definitions)]
        position = max((latest[x] for x in after), default=-1)
        if isinstance(op, ControlOp):
            position = len(clusters)
            clusters.append(None)
        elif (task := task_of(op)).formula is None or op.effectful or find_schedule(task, target, specific=True):
            # An operator with effects takes no prologue, so no kernel spans it. That is what makes a barrier.
            found = None if op.effectful or task.is_opaque else find_schedule(task, target)
            position = len(clusters)
            clusters.append(AnchorCluster(op, found.record.prologues(task) if found else (), nodes))
        elif position >= 0 and (cluster := clusters[position]) and not task_of(cluster.root).is_opaque:
            cluster.follow(op, {x for x in op.inputs if latest[x] == position})
        latest.update(dict.fromkeys(op.outputs, position))
    return [cluster for cluster in clusters if cluster is not None]


def _in_order(reads: Mapping[Part, Sequence[Tensor]]) -> list[Part]:
    """The parts in the given order, except that each comes after those it reads. `_grow_epilogues` rules out cycles."""
    writer = {y: part for part in reads for y in part.outputs}
    done: dict[Part, None] = {}
    stack = list(reads)[::-1]
    while stack:
        if waiting := [writer[x] for x in reads[stack[-1]] if x in writer and writer[x] not in done]:
            stack += reversed(waiting)
        else:
            done[stack.pop()] = None
    return list(done)


def fuse(graph: FlowGraph, target: Target) -> list[Part]:
    """The graph's kernels and views, in an order in which they can run."""
    nodes, users = Nodes(), graph.users()
    controls = [op for op in graph.nodes if isinstance(op, ControlOp)]
    outputs = {*graph.outputs, *(x for op in controls for x in op.inputs)}  # all that must be in memory

    anchored = _grow_epilogues(graph, target, nodes)
    anchors = {cluster.root for cluster in anchored}
    for each in anchored:
        each.seal(users, outputs, anchors)
    taken = {*controls, *(op for cluster in anchored for op in cluster.operators)}

    parts: dict[Operator, Cluster | View] = {cluster.root: cluster for cluster in anchored}
    readers: defaultdict[Tensor, dict[Cluster | View, None]] = defaultdict(dict)
    for cluster in anchored:
        for x in cluster.reads():
            readers[x][cluster] = None
    for op in reversed(graph.nodes):
        if op in taken:
            continue
        result = op.outputs[0]
        shareable = result not in outputs and (len(readers[result]) <= 1 or is_trivial(op))
        hosts = [host for host in readers[result] if shareable and isinstance(host, Cluster) and host.can_inline(op)]
        new_readers: list[Cluster | View] = []
        if shareable and len(hosts) == len(readers[result]):
            for host in hosts:
                host.inline(op)
            new_readers += hosts
        else:
            parts[op] = View(op.inputs[0], result) if task_of(op).is_view else InjectiveCluster(op, nodes)
            new_readers.append(parts[op])
        for reader in new_readers:
            for x in op.inputs if isinstance(reader, View) else set(op.inputs).intersection(reader.reads()):
                readers[x][reader] = None

    position = {op: i for i, op in enumerate(graph.nodes)}
    definitions = defining_outputs(controls)
    reads: dict[Part, list[Tensor]] = {}
    last_call: list[Tensor] = []
    for op in graph.nodes:
        if (found := Control(op) if isinstance(op, ControlOp) else parts.get(op)) is None:
            continue
        part, members = (found.group(position), found.operators) if isinstance(found, Cluster) else (found, [op])
        reads[part] = [
            *part.reads,
            *(definitions[s] for each in members for s in each.data_dependent_dims if s in definitions),
        ]
        if isinstance(op, ControlOp) and op.effect_order:
            reads[part] += last_call
            last_call = op.outputs[:1]
    return _in_order(reads)
