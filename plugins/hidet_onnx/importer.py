"""Run the converters over a graph."""

from collections.abc import Mapping

from attrs import evolve, frozen

from hidet_core import Device, Guard, PluginError, Tensor, UnsupportedError, recording
from hidet_onnx.converter import ConverterTable
from hidet_onnx.graph import Graph, Node
from hidet_onnx.node import OnnxNode, blaming


@frozen
class Conversion:
    """`guards` include those of operators that no output reads, since a Shape of their result may be in use."""

    outputs: list[Tensor]
    guards: tuple[Guard, ...]


def convert(graph: Graph, feeds: Mapping[str, Tensor], device: Device) -> Conversion:
    """The graph's outputs, traced from `feeds`. Nothing is computed, not even from weights alone."""
    values = {name: weight.to(device=device) for name, weight in graph.initializers.items()} | dict(feeds)
    needed = {*graph.outputs, *(name for node in graph.nodes for name in node.inputs)} - {""}
    converters = ConverterTable()
    guards: list[Guard] = []
    for node in graph.nodes:
        with blaming(f"the node {node.name!r} ({node.op_type})"), recording([node.name]) as recorded:
            view = OnnxNode(node, values, device)
            results = _results(converters, node, view)
            for position, name in enumerate(node.outputs):
                if position < len(results):
                    values[name] = results[position]
                elif name in needed:
                    raise UnsupportedError(f"its converter does not support output {position} ({name!r})")
        guards += [evolve(guard, sources=(node.name,)) for guard in view.guards]
        guards += [guard for op in recorded.operators for guard in op.guards]
    return Conversion([values[name] for name in graph.outputs], tuple(dict.fromkeys(guards)))


def _results(converters: ConverterTable, node: Node, view: OnnxNode) -> list[Tensor]:
    converter = converters.find(node.domain, node.op_type, node.opset)
    if converter is None:
        raise PluginError("the plugin that offered its converter when the model was read is no longer active")
    result = converter.convert(view)
    results = list(result) if isinstance(result, list | tuple) else [result]
    tensors = [tensor for tensor in results if isinstance(tensor, Tensor)]
    if len(tensors) < len(results):
        raise PluginError(f"its converter must return a Tensor or a list of them, not {type(result).__name__}")
    view._check_all_read()
    return tensors
