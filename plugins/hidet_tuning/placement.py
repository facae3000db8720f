"""Placement: which composites their libraries run, and which go back to our own kernels.

At search space 0 a library runs all that it has claimed. From space 1 the whole graph is built both ways, and timed
step by step. The two plans fuse differently, so their steps are compared by *region*: those of both that are linked by
having a node of the model in common.

    ours       [ matmul  bias  residual ] [ norm ]   |   [ merged q k v ]
    library    [ matmul  bias ] [ residual  norm ]   |   [ q ] [ k ] [ v ]

Each region goes to the faster side. A choice may cost more at its borders than it gains, so the mixed plan then races
the two pure ones, and the fastest of the three stays.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import TypeAlias

from attrs import evolve

from hidet_core.graph.flow_graph import FlowGraph
from hidet_core.runtime.plan import Declined
from hidet_core.runtime.variant import Variant
from hidet_core.tensor.tensor import Tensor
from hidet_offload.composite import CompositeOp

# The seconds of each step of each variant, measured in turns.
Timer: TypeAlias = Callable[[Sequence[Variant]], Sequence[Sequence[float]]]


def composites_in(graph: FlowGraph) -> list[CompositeOp]:
    return [op for op in graph.nodes if isinstance(op, CompositeOp)]


def _replace_composites(graph: FlowGraph, replace: Callable[[CompositeOp, list[Tensor]], list[Tensor]]) -> FlowGraph:
    if not composites_in(graph):
        return graph
    new: dict[Tensor, Tensor] = {}
    for op in graph.nodes:
        if isinstance(op, CompositeOp):
            new.update(zip(op.outputs, replace(op, [new.get(x, x) for x in op.inputs]), strict=True))
        else:
            op.retrace(new)
    return graph.with_outputs([new.get(y, y) for y in graph.outputs])


def _dissolve(graph: FlowGraph, leaving: Collection[CompositeOp]) -> FlowGraph:
    return _replace_composites(graph, lambda op, x: op.dissolved(x) if op in leaving else op.with_inputs(x).outputs)


def _named(graph: FlowGraph) -> FlowGraph:
    """Regions go by the names of nodes, which a graph that was traced by hand lacks."""
    new: dict[Tensor, Tensor] = {}
    for position, op in enumerate(graph.nodes):
        twin = op.retrace(new)
        twin.sources = op.sources or (f"{op.name} {position}",)
    return graph.with_outputs([new.get(y, y) for y in graph.outputs])


def _regions(variants: Sequence[Variant], seconds: Sequence[Sequence[float]]) -> dict[str, list[float]]:
    """For each node's name, the seconds that its region takes in each variant."""
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        while parents.setdefault(name, name) != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    for step in (step for variant in variants for step in variant.plan.steps):
        for name in step.sources:
            parents[root(name)] = root(step.sources[0])
    totals: defaultdict[str, list[float]] = defaultdict(lambda: [0.0] * len(variants))
    for side, (variant, own) in enumerate(zip(variants, seconds, strict=True)):
        for step, spent in zip(variant.plan.steps, own, strict=True):
            if step.sources:
                totals[root(step.sources[0])][side] += spent
    return {name: totals[root(name)] for name in list(parents)}


def _versus(ours: float, theirs: float) -> str:
    return f"{1e3 * ours:.4g} ms against {1e3 * theirs:.4g} ms"


def place(graph: FlowGraph, build: Callable[[FlowGraph, bool], Variant], timer: Timer) -> Variant:
    """The fastest build of a graph that has composites. `build` is told whether to tune our own kernels."""
    graph = _named(graph)
    claimed = composites_in(graph)
    ours, theirs = build(_dissolve(graph, set(claimed)), True), build(graph, False)
    regions, slower = _regions([ours, theirs], timer([ours, theirs])), {}
    for op in claimed:
        if (times := regions[op.sources[0]])[0] <= times[1]:
            slower[op] = f"our kernels are faster here: {_versus(*times)}"
    winner, lost = ours, slower
    if len(slower) < len(claimed):
        entrants = [ours, build(_dissolve(graph, slower), True), theirs]
        totals = list(map(sum, timer(entrants)))
        overall = f"the whole graph is faster without the library: {_versus(totals[0], min(totals[1:]))}"
        best = totals.index(min(totals))
        winner, lost = entrants[best], [dict.fromkeys(claimed, overall) | slower, slower, {}][best]
    declined = [Declined(op.name, op.sources, reason) for op, reason in lost.items()]
    return evolve(winner, declined=(*winner.declined, *declined))
