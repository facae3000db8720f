"""Random operators. The standard fixes their distributions, and leaves the samples to each implementation."""

import struct
from collections.abc import Sequence
from functools import partial

import hidet_ops as ops
from hidet_core import DataType, HidetValueError, Tensor
from hidet_core.ir import Dim, accumulator_type, boolean, float32, float64
from hidet_onnx.converter import OnnxConverter
from hidet_onnx.element_types import element_type
from hidet_onnx.node import OnnxNode


def _sample(node: OnnxNode, shape: Sequence[Dim], dtype: DataType, normal: bool = False) -> Tensor:
    seed = node.attribute("seed", None)
    bits = None if seed is None else int.from_bytes(struct.pack("<d", seed))
    return (ops.randn_like if normal else ops.rand_like)(ops.full(shape, 0, dtype, node.device), seed=bits)


def _dtype(node: OnnxNode) -> DataType:
    return node.input(0).dtype if (number := node.attribute("dtype", None)) is None else element_type(number)


def _random(node: OnnxNode, *, normal: bool, like: bool) -> Tensor:
    values = _sample(node, node.input(0).shape if like else node.sizes("shape"), _dtype(node), normal)
    offset = float(node.attribute("mean" if normal else "low"))
    return values * float(node.attribute("scale") if normal else node.attribute("high") - offset) + offset


def _bernoulli(node: OnnxNode) -> Tensor:
    p = node.input(0)
    return (_sample(node, p.shape, accumulator_type(p.dtype)) < p).astype(_dtype(node))


def _multinomial(node: OnnxNode) -> Tensor:
    """A sample is the number of classes whose cumulative probability a uniform one has reached."""
    logits = node.input(0)
    if logits.ndim != 2:
        raise HidetValueError(f"expected a matrix of log-probabilities, not {logits.signature()}")
    totals = ops.cumsum(ops.softmax(logits.astype(accumulator_type(logits.dtype)), 1).astype(float64), 1).unsqueeze(1)
    points = _sample(node, [logits.shape[0], node.attribute("sample_size"), 1], float64)
    return ops.sum(totals <= points * ops.max(totals, 2, keep_dim=True), 2).astype(_dtype(node))


def _dropout(node: OnnxNode) -> list[Tensor]:
    x = node.input(0)
    if not node.has(2) or (node.is_fixed(2) and not node.number(2)):
        node.ignore(1, "ratio", "seed")
        return [x, ops.full(x.shape, 1, boolean if node.opset >= 10 else x.dtype, x.device)]
    ratio = node.input(1).reshape([]) if node.has(1) else ops.full([], 0.5, float32, x.device)
    ratio = ops.where(node.input(2).reshape([]), ratio.astype(accumulator_type(x.dtype)), 0)
    kept = _sample(node, x.shape, ratio.dtype) >= ratio
    return [(x * kept.astype(x.dtype) * (1 / (1 - ratio))).astype(x.dtype), kept]


CONVERTERS = [
    OnnxConverter("Bernoulli", _bernoulli, since=15),
    OnnxConverter("Dropout", _dropout, since=7),
    OnnxConverter("Multinomial", _multinomial, since=7),
    OnnxConverter("RandomNormal", partial(_random, normal=True, like=False)),
    OnnxConverter("RandomNormalLike", partial(_random, normal=True, like=True)),
    OnnxConverter("RandomUniform", partial(_random, normal=False, like=False)),
    OnnxConverter("RandomUniformLike", partial(_random, normal=False, like=True)),
]
