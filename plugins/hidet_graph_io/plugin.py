"""The plugin's hooks."""

from typing import Any

from hidet_core import FlowGraph, Frontend, HidetValueError, ImportOptions, Method, hookimpl
from hidet_graph_io.flow_graph_file import FLOW_GRAPH_FILE, load_graph, save_graph
from hidet_graph_io.identify import saved_kind
from hidet_graph_io.instruments import ProfileInstrument, SaveGraphInstrument


def _load(path: Any, options: ImportOptions) -> FlowGraph:
    if (kind := str(saved_kind(path))) == FLOW_GRAPH_FILE.name:
        return options.applied_to(load_graph(path))
    opener = f"; load_{kind.replace(' ', '_')} opens it" if kind.startswith("compiled ") else ""
    raise HidetValueError(f"{path} is a saved {kind}, and not a model{opener}")


@hookimpl
def register_frontend() -> list[Frontend]:
    """It goes by a file's content, so it comes before the frontends that take any path."""
    return [Frontend("flow graph", lambda model: saved_kind(model) is not None, _load, priority=100)]


@hookimpl
def register_method() -> list[Method]:
    return [
        Method("FlowGraph.save", save_graph),
        Method("FlowGraph.load", load_graph),
        Method("PassContext.save_graph_instrument", SaveGraphInstrument),
        Method("PassContext.profile_pass_instrument", ProfileInstrument),
    ]
