"""The short way from a model to native code: find a frontend, optimise, build."""

from collections.abc import Mapping, Sequence
from typing import Any

from hidet_core.build.backend import find_backend
from hidet_core.errors import HidetTypeError, HidetValueError, UnsupportedError
from hidet_core.graph.flow_graph import FlowGraph
from hidet_core.graph.frontend import FRONTENDS, ImportOptions
from hidet_core.graph.operator import recording
from hidet_core.ir.expr import Dim
from hidet_core.passes.context import derived_context
from hidet_core.passes.manager import optimize
from hidet_core.passes.pipeline import build
from hidet_core.plugin.config import checked
from hidet_core.plugin.option import get_search_space
from hidet_core.plugin.registry import registry
from hidet_core.runtime.compiled_graph import CompiledGraph
from hidet_core.tensor.device import DeviceLike, as_device


def _adapt(graph: FlowGraph, options: ImportOptions) -> FlowGraph:
    if elsewhere := [x.device for x in graph.inputs + graph.outputs if x.device != options.device]:
        raise HidetValueError(f"the graph was traced on {elsewhere[0]}, so it cannot be compiled for {options.device}")
    if not options.shapes:
        return graph
    inputs = options.input_symbols(graph.signature().inputs)
    with recording():
        return graph.with_inputs(inputs)


def _import(model: Any, options: ImportOptions) -> FlowGraph:
    if isinstance(model, FlowGraph):
        return _adapt(model, options)
    frontends = FRONTENDS.records()
    for frontend in frontends:
        if frontend.accepts(model):
            return frontend.load(model, options)
    absences = [reason for name in registry().plugins if (reason := registry().explain_absence(name))]
    known = ", ".join(frontend.name for frontend in frontends) or "none"
    raise HidetTypeError("; ".join([f"no frontend accepts a {type(model).__name__} (frontends: {known})", *absences]))


def compile(
    model: Any,
    example_inputs: Any = None,
    *,
    device: DeviceLike = "cpu",
    arch: str | None = None,
    shapes: Mapping[str, Sequence[Dim | str]] | None = None,
    precision: str | None = None,
    space: int | None = None,
    libraries: Sequence[str] = (),
    donate: Mapping[str, str] | None = None,
) -> CompiledGraph:
    """Optimise and build an ONNX model (a path or a ModelProto), a `FlowGraph`, or whatever a frontend accepts.

    A model's dynamic sizes stay symbolic, so one build serves them all. `shapes={"ids": ("batch", 128)}` pins sizes
    by number and frees them by name. `arch` defaults to this machine. `donate={"input": "output"}` writes that
    output over that input.
    """
    place = as_device(device)
    find_backend(place.kind).target(arch)  # refuse a missing back end before the model is read
    checked("search_space", get_search_space() if space is None else space, "compile")
    if libraries:
        raise UnsupportedError(f"no enabled plugin offloads to the libraries {list(libraries)}")
    for name, value in ("shapes", shapes), ("donate", donate):
        if not isinstance(value, Mapping | None):
            raise HidetTypeError(f"{name} must be a dict keyed by input name, not {type(value).__name__}")
    context = derived_context({})
    if precision is not None:
        context.set_precision(precision)
    graph = _import(model, ImportOptions(device=place, example_inputs=example_inputs, shapes=shapes or {}))
    with context:
        graph = optimize(graph)
        return build(graph, arch, donate)
