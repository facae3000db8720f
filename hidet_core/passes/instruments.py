"""Observers of the passes."""

from hidet_core.graph.flow_graph import FlowGraph


class GraphPassInstrument:
    """Override any of these, and append an instance to `PassContext.instruments`."""

    def before_all_passes(self, graph: FlowGraph) -> None:
        """Called once, with the graph that was given."""

    def before_pass(self, pass_name: str, graph: FlowGraph) -> None:
        """Called with the input of each pass."""

    def after_pass(self, pass_name: str, graph: FlowGraph) -> None:
        """Called with the result of each pass."""

    def after_all_passes(self, graph: FlowGraph) -> None:
        """Called once, with the final graph."""
