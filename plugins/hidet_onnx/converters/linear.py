"""Matrix products."""

import hidet_ops as ops
from hidet_core import HidetValueError, Tensor, UnsupportedError
from hidet_onnx.converter import OnnxConverter
from hidet_onnx.node import OnnxNode


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    if x.dtype.is_float():
        return ops.multiply(x, factor)
    if not factor.is_integer():
        raise UnsupportedError(f"a product of {x.dtype} cannot be scaled by {factor}")
    return ops.multiply(x, int(factor))


def _gemm(node: OnnxNode) -> Tensor:
    a, b = node.input(0), node.input(1)
    if b.ndim != 2:
        raise HidetValueError(f"B must be a matrix, not {b.signature()}")
    if node.attribute("transA") and a.ndim > 1:
        a = a.transpose(-2, -1)
    if node.attribute("transB"):
        b = b.transpose(0, 1)
    product = _scaled(ops.matmul(a, b), node.attribute("alpha"))
    beta = node.attribute("beta")
    # At beta = 0 not even a NaN in C reaches the result.
    if beta == 0 or not node.has(2):
        node.ignore(2)
        return product
    return ops.add(product, _scaled(node.input(2), beta))


CONVERTERS = [
    OnnxConverter("Einsum", lambda node: ops.einsum(node.attribute("equation"), node.inputs()), since=12),
    OnnxConverter("Gemm", _gemm),
    OnnxConverter("MatMul", lambda node: ops.matmul(node.input(0), node.input(1))),
]
