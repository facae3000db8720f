"""From a ModelProto to a `Graph`: all that can be checked or refused before any node is converted."""

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto

from hidet_core import DataType, HidetValueError, PluginError, UnsupportedError
from hidet_core.ir import Dim, Symbol
from hidet_onnx.converter import CONVERTERS, ConverterTable, canonical_domain
from hidet_onnx.element_types import element_type
from hidet_onnx.files import missing_part, read_model
from hidet_onnx.graph import Graph, Input, Node
from hidet_onnx.node import blaming
from hidet_onnx.tensors import read_tensor

_NAMES_SHOWN = 3
_MAX_OPSET = 2**31 - 1


def parse(source: ModelProto | Path) -> Graph:
    model, path = (read_model(source), source) if isinstance(source, Path) else (source, None)
    if part := missing_part(model):
        raise HidetValueError(f"the ModelProto is empty or truncated: it holds no {part}")
    parser = _Parser(model, path)
    parser.check_operators(model.graph)
    return parser.graph(model.graph)


class _Parser:
    def __init__(self, model: ModelProto, path: Path | None) -> None:
        self._path = path
        self._opsets = {canonical_domain(entry.domain): entry.version for entry in model.opset_import}

    def _operator(self, node: NodeProto) -> tuple[str, str, int]:
        domain = canonical_domain(node.domain)
        if not 0 < self._opsets.get(domain, 0) <= _MAX_OPSET:
            raise HidetValueError(
                f"the model is truncated or corrupt: it imports no version of the domain {domain or 'ai.onnx'!r}, "
                f"which the node {_node_name(node)!r} uses"
            )
        return domain, node.op_type, self._opsets[domain]

    def check_operators(self, graph: GraphProto) -> None:
        """Refuse every operator without a converter at once, so that nobody has to find them one at a time."""
        users: defaultdict[tuple[str, str, int], list[str]] = defaultdict(list)
        for node in _nested_nodes(graph):
            users[self._operator(node)].append(_node_name(node))
        if not CONVERTERS.records():
            raise PluginError("ONNX cannot be read while the plugin 'onnx' is off; `hidet plugins` says why it is")
        converters, lines = ConverterTable(), []
        for (domain, op_type, opset), names in users.items():
            if converters.find(domain, op_type, opset) is None:
                title = f"{domain}.{op_type}" if domain else str(op_type)
                since = converters.earliest(domain, op_type)
                version = f"opset {opset}" + (f", supported from {since}" if since else "")
                more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
                lines.append(f"  {title} ({version}): {', '.join(map(repr, names[:_NAMES_SHOWN]))}{more}")
        if lines:
            heading = f"the model uses {len(lines)} unsupported operator{'s' * (len(lines) > 1)}, in these nodes:"
            advice = f"A plugin can add an operator through the hook {CONVERTERS.name}; see docs/onnx.md."
            raise UnsupportedError("\n".join([heading, *sorted(lines), advice]))

    def graph(self, proto: GraphProto) -> Graph:
        if not proto.output:
            raise HidetValueError("the model's graph has no outputs")
        if proto.sparse_initializer:
            raise UnsupportedError(f"the sparse initializer {proto.sparse_initializer[0].values.name!r} is unsupported")
        inputs = _inputs(proto.input)
        for output in proto.output:
            if output.type.tensor_type.elem_type or output.type.WhichOneof("value") not in (None, "tensor_type"):
                with blaming(f"the output {output.name!r}"):
                    _tensor_dtype(output)
        initializers = {}
        for stored in proto.initializer:
            with blaming(f"the initializer {stored.name!r}"):
                initializers[stored.name] = read_tensor(stored, self._path)
        outputs = tuple(output.name for output in proto.output)
        nodes = _in_order([self._node(node) for node in proto.node], {*inputs, *initializers}, outputs)
        return Graph(inputs, initializers, nodes, outputs)

    def _node(self, proto: NodeProto) -> Node:
        domain, op_type, opset = self._operator(proto)
        name = _node_name(proto)
        kinds, defaults = _schema(domain, op_type, opset)
        attributes = {}
        for attribute in proto.attribute:
            with blaming(f"the attribute {attribute.name!r} of the node {name!r} ({op_type})"):
                if (kind := kinds.get(attribute.name, attribute.type)) != attribute.type:
                    raise HidetValueError(f"it has the type {_kind_name(attribute.type)}, expected {_kind_name(kind)}")
                # protobuf gives bytes for a name that is not UTF-8.
                attributes[str(attribute.name)] = _attribute_value(attribute, self._path)
        return Node(name, domain, op_type, opset, tuple(proto.input), tuple(proto.output), attributes, defaults)


def _node_name(node: NodeProto) -> str:
    return str(node.name or f"{node.op_type}:{next(filter(None, node.output), '')}")


def _nested_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _nested_nodes(body)


@cache
def _schema(domain: str, op_type: str, opset: int) -> tuple[Mapping[str, int], Mapping[str, Any]]:
    """The types of an operator's attributes, and their defaults. An operator that onnx does not know has neither."""
    try:
        attributes = onnx.defs.get_schema(op_type, opset, domain).attributes
    except onnx.defs.SchemaError:
        return {}, {}
    defaults = {name: entry.default_value for name, entry in attributes.items()}
    return (
        {name: int(entry.type) for name, entry in attributes.items()},  # type: ignore[call-overload, unused-ignore]
        {name: _attribute_value(default, None) for name, default in defaults.items() if default.type},
    )


def _kind_name(kind: int) -> str:
    return str(AttributeProto.AttributeType.Name(kind))


def _attribute_value(proto: AttributeProto, path: Path | None) -> Any:
    match proto.type:
        case AttributeProto.INT | AttributeProto.FLOAT | AttributeProto.INTS | AttributeProto.FLOATS:
            return onnx.helper.get_attribute_value(proto)
        case AttributeProto.STRING:
            return proto.s.decode(errors="replace")
        case AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in proto.strings]
        case AttributeProto.TENSOR:
            return read_tensor(proto.t, path)
        case AttributeProto.TENSORS:
            return [read_tensor(tensor, path) for tensor in proto.tensors]
    raise UnsupportedError(f"attributes of the type {_kind_name(proto.type)} are not supported")


def _tensor_dtype(value: ValueInfoProto) -> DataType:
    kind = value.type.WhichOneof("value")
    if kind is None:
        raise HidetValueError("it has no type")
    if kind != "tensor_type":
        raise UnsupportedError(f"its type is {kind.removesuffix('_type')}, and only dense tensors are supported")
    return element_type(value.type.tensor_type.elem_type)


def _inputs(declared: Sequence[ValueInfoProto]) -> dict[str, Input]:
    taken = {dim.dim_param for value in declared for dim in value.type.tensor_type.shape.dim}

    def size(dim: onnx.TensorShapeProto.Dimension, stem: str) -> Dim:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        # Exporters write these for a size that they know nothing of, so two of them need not be equal.
        if dim.dim_param not in ("", "?", "-1", "None"):
            return Symbol(str(dim.dim_param))
        name = next(name for n in itertools.count() if (name := stem + "_" * n) not in taken)
        taken.add(name)
        return Symbol(name)

    inputs = {}
    for value in declared:
        with blaming(f"the input {value.name!r}"):
            dtype, kind = _tensor_dtype(value), value.type.tensor_type
        shape = tuple(size(dim, f"{value.name}_dim{axis}") for axis, dim in enumerate(kind.shape.dim))
        inputs[value.name] = Input(value.name, dtype, shape if kind.HasField("shape") else None)
    return inputs


def _in_order(nodes: Sequence[Node], given: set[str], outputs: Sequence[str]) -> tuple[Node, ...]:
    """The standard wants nodes sorted, but graph-editing tools append them anywhere and onnxruntime accepts that."""
    makers: dict[str, Node] = {}
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in makers or name in given:
                raise HidetValueError(f"the model is corrupt: the node {node.name!r} defines {name!r} a second time")
            makers[name] = node
    uses = [(f"the node {node.name!r} reads", name) for node in nodes for name in filter(None, node.inputs)]
    for user, name in [*uses, *(("it outputs", name) for name in outputs)]:
        if name not in makers and name not in given:
            raise HidetValueError(f"the model is corrupt: {user} {name!r}, which nothing defines")
    sorter = graphlib.TopologicalSorter({node: [makers[x] for x in node.inputs if x in makers] for node in nodes})
    try:
        return tuple(sorter.static_order())
    except graphlib.CycleError as error:
        raise HidetValueError(f"the model is corrupt: the node {error.args[1][0].name!r} depends on itself") from None
