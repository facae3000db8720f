"""A BERT-like encoder with random weights, for when no model can be downloaded. It takes MiniLM's inputs."""

import itertools
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

VOCABULARY = 1000
_POSITIONS = 512


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._random, self._numbers = np.random.default_rng(0), itertools.count()

    def constant(self, array: NDArray[Any]) -> str:
        self.initializers.append(numpy_helper.from_array(array, f"constant_{next(self._numbers)}"))
        return str(self.initializers[-1].name)

    def weight(self, *shape: int, mean: float = 0.0, scale: float = 0.1) -> str:
        return self.constant(self._random.normal(mean, scale, shape).astype(np.float32))

    def node(self, op_type: str, *inputs: str | float | list[int], **attributes: Any) -> str:
        """A float among the inputs becomes a float32 constant, and a list an int64 one."""
        names = [
            x if isinstance(x, str) else self.constant(np.array(x, np.int64 if isinstance(x, list) else np.float32))
            for x in inputs
        ]
        name = f"{op_type}_{next(self._numbers)}"
        self.nodes.append(helper.make_node(op_type, names, [name], name=name, **attributes))
        return name

    def linear(self, x: str, rows: int, columns: int) -> str:
        return self.node(
            "Add", self.node("MatMul", x, self.weight(rows, columns, scale=rows**-0.5)), self.weight(columns)
        )

    def layer_norm(self, x: str, width: int) -> str:
        return self.node("LayerNormalization", x, self.weight(width, mean=1.0), self.weight(width))


def _attention(b: _Builder, x: str, mask: str, width: int, heads: int) -> str:
    def project(order: list[int]) -> str:
        split = b.node("Reshape", b.linear(x, width, width), [0, 0, heads, width // heads])
        return b.node("Transpose", split, perm=order)

    query, key, value = project([0, 2, 1, 3]), project([0, 2, 3, 1]), project([0, 2, 1, 3])
    scores = b.node("Add", b.node("Div", b.node("MatMul", query, key), (width // heads) ** 0.5), mask)
    mixed = b.node("Transpose", b.node("MatMul", b.node("Softmax", scores, axis=-1), value), perm=[0, 2, 1, 3])
    return b.linear(b.node("Reshape", mixed, [0, 0, width]), width, width)


def _feed_forward(b: _Builder, x: str, width: int) -> str:
    wide = b.linear(x, width, 4 * width)
    gate = b.node("Add", b.node("Erf", b.node("Div", wide, 2**0.5)), 1.0)
    return b.linear(b.node("Mul", b.node("Mul", wide, gate), 0.5), 4 * width, width)


def small_transformer(layers: int = 2, width: int = 256, heads: int = 4) -> onnx.ModelProto:
    b = _Builder()
    length = b.node("Shape", "input_ids", start=1)
    x = b.node("Gather", b.weight(VOCABULARY, width), "input_ids")
    x = b.node("Add", x, b.node("Gather", b.weight(2, width), "token_type_ids"))
    x = b.layer_norm(b.node("Add", x, b.node("Slice", b.weight(_POSITIONS, width), [0], length, [0])), width)
    kept = b.node("Cast", b.node("Unsqueeze", "attention_mask", [1, 2]), to=TensorProto.FLOAT)
    mask = b.node("Mul", b.node("Sub", 1.0, kept), -1e4)
    for _ in range(layers):
        x = b.layer_norm(b.node("Add", x, _attention(b, x, mask, width, heads)), width)
        x = b.layer_norm(b.node("Add", x, _feed_forward(b, x, width)), width)
    b.nodes[-1].output[0] = "last_hidden_state"

    names = "input_ids", "attention_mask", "token_type_ids"
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "length"]) for name in names]
    output = helper.make_tensor_value_info("last_hidden_state", TensorProto.FLOAT, ["batch", "length", width])
    graph = helper.make_graph(b.nodes, "small_transformer", inputs, [output], b.initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
