"""A model's values, node by node, and something other than the compiler to compute them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from attrs import frozen
from numpy.typing import NDArray

from hidet.cli.inputs import Arrays
from hidet_core import FlowGraph, Frontend, Hook, ImportOptions, Tensor, asarray, import_model, option
from hidet_core.ir import bfloat16
from hidet_graph_io import saved_kind

Evaluate: TypeAlias = Callable[[Arrays], Arrays]


@frozen(eq=False)
class Value:
    """A result of the model's node `node`."""

    name: str
    node: str
    tensor: Tensor


@frozen
class Reference:
    """`values` are in an order in which they can be computed. `evaluate` gives all of them, and the graph's outputs."""

    name: str
    graph: FlowGraph
    values: list[Value]
    evaluate: Evaluate


def tolerance_for(array: NDArray[Any]) -> float:
    """The error that rounding may explain."""
    return 0.0 if array.dtype.kind in "biu" else {"float16": 1e-2, "bfloat16": 5e-2}.get(array.dtype.name, 1e-4)


def is_onnx(model: str) -> bool:
    frontends = Hook.of("register_frontend", Frontend).records()
    frontend = next((each.name for each in frontends if each.accepts(model)), None)
    return frontend == "onnx" and saved_kind(model) is None


def exposing(graph: FlowGraph, values: Sequence[Value]) -> FlowGraph:
    """The part of `graph` that computes `values`, with those as its outputs."""
    part = FlowGraph([value.tensor for value in values], graph.inputs)
    part.input_names, part.output_names = graph.input_names, [value.name for value in values]
    part.guards = graph.guards
    return part


def _onnxruntime(model: str, options: ImportOptions) -> Reference:
    from hidet_onnx import onnxruntime_session, trace_values  # noqa: PLC0415 - only an ONNX model needs the frontend

    graph, named = trace_values(model, options)
    # onnxruntime cannot hand over bfloat16.
    values = [Value(name, node, tensor) for name, (node, tensor) in named.items() if tensor.dtype is not bfloat16]
    session = onnxruntime_session(model, option.get_num_threads(), [value.name for value in values])
    return Reference("onnxruntime", graph, values, session)


def _one_at_a_time(model: str, options: ImportOptions) -> Reference:
    graph = import_model(model, options)
    values = [
        Value(f"<{position}.{i}>", op.sources[0] if op.sources else f"{op.name} {position}", y)
        for position, op in enumerate(graph.nodes)
        for i, y in enumerate(op.outputs)
    ]
    whole = exposing(graph, [*values, *map(Value, graph.output_names, graph.output_names, graph.outputs)])

    def evaluate(feeds: Arrays) -> Arrays:
        inputs = [asarray(feeds[name], device=options.device) for name in graph.input_names]
        results = whole._replay(inputs, graph.signature().bind([x.shape for x in inputs]))
        return {name: y.cpu().numpy() for name, y in zip(whole.output_names, results, strict=True)}

    return Reference("its operators run one at a time", graph, values, evaluate)


def find_reference(model: str, options: ImportOptions) -> Reference:
    return (_onnxruntime if is_onnx(model) else _one_at_a_time)(model, options)
