"""The arithmetic in a model: its convolutions and matrix products, done directly, at two operations a multiply-add."""

# ruff: noqa: PLC0415

import math
import os
from collections.abc import Sequence

import onnx

from benchmarks.models import Case

_COUNTED = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
# A count that left these out would mislead.
_UNCOUNTED = {"Attention", "Einsum", "GRU", "LSTM", "RNN", "If", "Loop", "Scan"}


def _multiply_adds(node: onnx.NodeProto, a: Sequence[int], b: Sequence[int], out: Sequence[int]) -> int:
    match node.op_type:
        case "Conv":
            return math.prod(out) * math.prod(b[1:])
        case "ConvTranspose":
            return math.prod(a) * math.prod(b[1:])
        case "Gemm":
            return math.prod(a) * out[1]
    return math.prod(out) * a[-1]


def count_flops(case: Case) -> int | None:
    """None if the model has work that is not counted.

    ONNX's shape inference loses track in most transformers, so onnxruntime runs the model and gives the shapes.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    model = onnx.load(case.path, load_external_data=False)
    if any(node.op_type in _UNCOUNTED or node.domain not in ("", "ai.onnx") for node in model.graph.node):
        return None
    nodes = [node for node in model.graph.node if node.op_type in _COUNTED]
    if not nodes:
        return 0
    operands = [(*node.input[:2], node.output[0]) for node in nodes]
    probes = {name: f"shape of {name}" for names in operands for name in names}
    for name, probe in probes.items():
        model.graph.node.append(onnx.helper.make_node("Shape", [name], [probe]))
        model.graph.output.append(onnx.helper.make_tensor_value_info(probe, onnx.TensorProto.INT64, [None]))

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(case.path.parent))
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        shapes = dict(zip(probes, session.run(list(probes.values()), case.feeds), strict=True))
    except Exception:  # its classes share no base; the other engines can still be timed on a model that it refuses
        return None
    return 2 * sum(
        _multiply_adds(node, *(shapes[name].tolist() for name in names))
        for node, names in zip(nodes, operands, strict=True)
    )
