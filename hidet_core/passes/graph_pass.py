"""A transformation of a whole graph, and the phases in which passes and rules run."""

from collections.abc import Callable
from typing import Any

from attrs import field, frozen

from hidet_core.errors import PluginError, blame
from hidet_core.graph.flow_graph import FlowGraph
from hidet_core.graph.operator import recording
from hidet_core.graph.scopes import everywhere
from hidet_core.passes.context import PassContext
from hidet_core.plugin.registry import Hook

# `optimize` knows no hardware. Resolving leaves new work for the first phases, so two of them run again.
OPTIMIZE_PHASES = ("fold", "recognize", "simplify", "precision", "resolve", "fold", "simplify")
# `build` has a target. The last phase sees the operators that will be scheduled.
BUILD_PHASES = ("algorithm", "layout", "packing", "lowering")
PHASES_EXPECTED = f"whose phase is one of {', '.join(dict.fromkeys(OPTIMIZE_PHASES + BUILD_PHASES))}"


def has_phase(record: Any) -> bool:
    return record.phase in OPTIMIZE_PHASES + BUILD_PHASES


def runs_in(record: Any, phase: str, backend: str | None) -> bool:
    """Whether a pass or rule runs now. One that names a back end waits for the build, whatever its phase."""
    if record.backend is None:
        return bool(record.phase == phase)
    return bool(record.backend == backend) and phase == (
        record.phase if record.phase in BUILD_PHASES else BUILD_PHASES[0]
    )


@frozen
class GraphPass:
    """`run(graph, context)` returns a new graph, usually by `graph.with_outputs`, or the same one if it has no work."""

    name: str
    run: Callable[[FlowGraph, PassContext], FlowGraph]
    phase: str = field(default="simplify", kw_only=True)
    backend: str | None = field(default=None, kw_only=True)
    priority: int = field(default=0, kw_only=True)

    def __call__(self, graph: FlowGraph) -> FlowGraph:
        """Run on every subgraph and then on the graph, under the current context and its instruments."""
        context = PassContext.current()
        for instrument in context.instruments:
            instrument.before_pass(self.name, graph)
        result = everywhere(graph, lambda each: self._checked(each, context))
        for instrument in context.instruments:
            instrument.after_pass(self.name, result)
        return result

    def _checked(self, graph: FlowGraph, context: PassContext) -> FlowGraph:
        with blame(f"the pass {self.name!r}"), recording():
            result = self.run(graph, context)
        if not isinstance(result, FlowGraph) or _types(result) != _types(graph):
            raise PluginError(f"the pass {self.name!r} must return a FlowGraph with the same inputs and outputs")
        return result


def _types(graph: FlowGraph) -> list[object]:
    return [len(graph.inputs), *((x.shape, x.dtype) for x in graph.inputs + graph.outputs)]


PASSES: Hook[GraphPass] = Hook(
    "register_pass",
    f"GraphPass instances {PHASES_EXPECTED}",
    lambda record: isinstance(record, GraphPass) and has_phase(record),
)
