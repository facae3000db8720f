"""The saved form of a `FlowGraph`: the names and attributes of its operators, and its weights. It holds no code."""

from collections.abc import Mapping, Sequence
from typing import Any

from attrs import frozen

from hidet_core.errors import HidetError, HidetValueError, UnsupportedError, blame
from hidet_core.graph.attribute_values import checked_decoder, decode, encode
from hidet_core.graph.operator import Operator, recording
from hidet_core.graph.operator_names import OperatorClasses, saved_name
from hidet_core.graph.parameters import parameter, parameter_name
from hidet_core.ir.dtypes import data_type
from hidet_core.ir.fusion import structure
from hidet_core.ir.guards import Guard
from hidet_core.runtime.archive import ArchiveReader, Kind, reading, writing
from hidet_core.runtime.encoding import Encoder
from hidet_core.runtime.replace import PathLike
from hidet_core.runtime.signature import TensorSpec, name_sources
from hidet_core.tensor.creation import symbol
from hidet_core.tensor.tensor import Tensor

FLOW_GRAPH_FILE = Kind("flow graph", 1, "FlowGraph.load")


@frozen
class GraphParts:
    """All that makes a `FlowGraph`, under the names of its attributes."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    nodes: Sequence[Operator]
    input_names: Sequence[str]
    output_names: Sequence[str]
    guards: Sequence[Guard]
    configs: Mapping[str, Any]


def _rebuilt(op_class: type[Operator], inputs: Sequence[Tensor], attrs: Any, sources: Sequence[str]) -> Operator:
    with recording(sources), blame(f"{op_class.__name__}(*inputs, **attrs)"):
        return op_class(*inputs, **attrs)  # type: ignore[arg-type]


def _meaning(op: Operator) -> object:
    definition = op.task and (type(op.task), structure([op.task.inputs, op.task.outputs]))
    return op.inputs, [(y.shape, y.dtype) for y in op.outputs], definition


def _check_rebuilds(op: Operator, classes: OperatorClasses, where: str) -> None:
    """Find out now what would otherwise show only when the file is opened, or never."""
    try:
        if type(op) is Operator:
            raise HidetValueError("it needs a class of its own, derived from Operator")
        if classes[saved_name(type(op))] is not type(op):
            raise HidetValueError("its class has been defined again since it was made")
        if _meaning(_rebuilt(type(op), op.inputs, op.attrs, ())) != _meaning(op):
            raise HidetValueError("type(op)(*op.inputs, **op.attrs) is another operator; list all of its attributes")
    except HidetError as error:
        raise HidetValueError(f"cannot save {where}: {error}") from error


def save_graph(graph: GraphParts, path: PathLike) -> None:
    encoder, classes = Encoder(), OperatorClasses()
    uses = [*(x for op in graph.nodes for x in op.inputs), *graph.outputs]
    constants = list(dict.fromkeys(x for x in uses if x.storage is not None))
    tensors = [*graph.inputs, *constants, *(y for op in graph.nodes for y in op.outputs)]
    # An input may be one output of an operator that is in the graph for another.
    numbers = {tensor: i for i, tensor in reversed(list(enumerate(tensors)))}

    def described(name: str, tensor: Tensor) -> dict[str, Any]:
        return encoder.spec(TensorSpec(name, tensor.dtype, tensor.shape)) | {"device": str(tensor.device)}

    def node(op: Operator) -> dict[str, Any]:
        where = f"the operator {op.name} in {name_sources(op.sources, 'the graph')}"
        attrs = {name: encode(value, encoder, f"the attribute {name!r} of {where}") for name, value in op.attrs.items()}
        _check_rebuilds(op, classes, where)
        return {
            "operator": saved_name(type(op)),
            "inputs": [numbers[x] for x in op.inputs],
            "attrs": attrs,
            "outputs": [{"dtype": y.dtype.name, "rank": y.ndim} for y in op.outputs],
            "sources": op.sources,
        }

    content = {
        "expressions": encoder.expressions,
        "inputs": [described(*pair) for pair in zip(graph.input_names, graph.inputs, strict=True)],
        "nodes": list(map(node, graph.nodes)),
        "outputs": [
            {"name": name, "tensor": numbers[y]} for name, y in zip(graph.output_names, graph.outputs, strict=True)
        ],
        "guards": list(map(encoder.guard, graph.guards)),
        "configs": {name: encode(value, encoder, f"the setting {name!r}") for name, value in graph.configs.items()},
    }
    with writing(path, FLOW_GRAPH_FILE) as archive:
        content["constants"] = [
            archive.add_tensor(x) | {"device": str(x.device)}
            if (name := parameter_name(x)) is None
            else described(name, x)
            for x in constants
        ]
        archive.content = content


def _constant(archive: ArchiveReader, record: dict[str, Any]) -> Tensor:
    if "data" not in record:
        return parameter(record["name"], record["shape"], record["dtype"], record["device"])
    stored = archive.tensor(record)  # equal weights share their pages, and are still distinct tensors
    return Tensor(stored.shape, stored.dtype, stored.device, stored.storage).to(device=record["device"])


def load_graph(path: PathLike) -> GraphParts:
    with reading(path, FLOW_GRAPH_FILE) as archive:
        content, classes = archive.content, OperatorClasses()
        try:
            op_classes = [classes[record["operator"]] for record in content["nodes"]]
        except UnsupportedError as error:
            raise UnsupportedError(f"cannot load {path}: {error}") from None
        decoder = checked_decoder(content["expressions"])
        specs = [(decoder.spec(record), record["device"]) for record in content["inputs"]]
        inputs = [symbol(spec.shape, spec.dtype, device) for spec, device in specs]
        tensors, nodes = [*inputs, *(_constant(archive, record) for record in content["constants"])], []
        for op_class, record in zip(op_classes, content["nodes"], strict=True):
            attrs = {name: decode(value, decoder) for name, value in record["attrs"].items()}
            nodes.append(op := _rebuilt(op_class, [tensors[i] for i in record["inputs"]], attrs, record["sources"]))
            if [(y.dtype, y.ndim) for y in op.outputs] != [
                (data_type(y["dtype"]), y["rank"]) for y in record["outputs"]
            ]:
                raise HidetValueError(f"cannot load {path}: {record['operator']} now gives other outputs than it did")
            tensors += op.outputs
        return GraphParts(
            inputs,
            [tensors[record["tensor"]] for record in content["outputs"]],
            nodes,
            [spec.name for spec, _ in specs],
            [record["name"] for record in content["outputs"]],
            tuple(map(decoder.guard, content["guards"])),
            {name: decode(value, decoder) for name, value in content["configs"].items()},
        )
