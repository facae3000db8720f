"""A graph's outline, which is kept with its build."""

from hidet_core.graph.flow_graph import FlowGraph
from hidet_core.runtime.outline import Outline, OutlineNode


def outline(graph: FlowGraph) -> Outline:
    """Weights, and the work on them alone, are left out."""
    named = zip(graph.input_names, graph.inputs, strict=True)
    nodes = [OutlineNode("input", x.signature(), (name,), ()) for name, x in named]
    makers = {x: position for position, x in enumerate(graph.inputs)}
    for op in graph.nodes:
        if not all(y.is_const for y in op.outputs):
            reads = tuple(makers[x] for x in op.inputs if x in makers)
            makers |= dict.fromkeys(op.outputs, len(nodes))
            nodes.append(OutlineNode(op.name, ", ".join(y.signature() for y in op.outputs), op.sources, reads))
    for name, y in zip(graph.output_names, graph.outputs, strict=True):
        nodes.append(OutlineNode("output", y.signature(), (name,), (makers[y],) if y in makers else ()))
    return tuple(nodes)
