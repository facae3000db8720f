"""Run the converters over a graph."""

from collections.abc import Mapping

from attrs import evolve

from hidet_core import Device, Guard, PluginError, Tensor, UnsupportedError, recording
from hidet_onnx.converter import ConverterTable
from hidet_onnx.graph import Graph, Node, Value
from hidet_onnx.node import OnnxNode, blaming
from hidet_onnx.subgraph import Conversion


def convert(graph: Graph, feeds: Mapping[str, Value], device: Device) -> Conversion:
    """The graph's outputs, traced from `feeds`. Nothing is computed, not even from weights alone."""
    return _Importer(device).convert(graph, feeds)


class _Importer:
    def __init__(self, device: Device) -> None:
        self._device, self._converters = device, ConverterTable()

    def convert(self, graph: Graph, feeds: Mapping[str, Value]) -> Conversion:
        values: dict[str, Value] = {name: x.to(device=self._device) for name, x in graph.initializers.items()}
        values |= feeds
        needed = {*graph.outputs, *(name for node in graph.nodes for name in node.reads)}
        guards: list[Guard] = []
        for node in graph.nodes:
            with blaming(f"the node {node.name!r} ({node.op_type})"), recording([node.name]) as recorded:
                view = OnnxNode(node, values, self._device, self.convert)
                results = self._results(node, view)
                for position, name in enumerate(node.outputs):
                    if position < len(results):
                        values[name] = results[position]
                    elif name in needed:
                        raise UnsupportedError(f"its converter does not support output {position} ({name!r})")
            guards += [evolve(guard, sources=(node.name,)) for guard in view.guards]
            guards += [guard for op in recorded.operators for guard in op.guards]
        return Conversion([values[name] for name in graph.outputs], tuple(dict.fromkeys(guards)))

    def _results(self, node: Node, view: OnnxNode) -> list[Value]:
        converter = self._converters.find(node.domain, node.op_type, node.opset)
        if converter is None and node.expand is None:
            raise PluginError("the plugin that offered its converter when the model was read is no longer active")
        result = converter.convert(view) if converter else view.expand()
        results: list[Value] = [result] if isinstance(result, Tensor) else []
        if isinstance(result, list | tuple) and all(map(_is_value, result)):
            results = list(result)
        elif not results:
            raise PluginError(f"its converter must return a Tensor or a list of them, not {type(result).__name__}")
        view._check_all_read()
        return results


def _is_value(value: object) -> bool:
    return value is None or all(isinstance(x, Tensor) for x in (value if isinstance(value, list) else [value]))
