"""Operators that read no data: constants, ranges and the sizes of tensors."""

import hidet_ops as ops
from hidet_core import HidetValueError, Tensor, UnsupportedError, asarray
from hidet_onnx.converter import OnnxConverter
from hidet_onnx.node import OnnxNode

_CONSTANT_FORMS = {
    "value": None,
    "value_float": "float32",
    "value_floats": "float32",
    "value_int": "int64",
    "value_ints": "int64",
}


def _constant(node: OnnxNode) -> Tensor:
    if node.has("value_string") or node.has("value_strings"):
        raise UnsupportedError("strings are not supported")
    forms = list(filter(node.has, _CONSTANT_FORMS))
    if len(forms) != 1:
        raise HidetValueError(f"it must set exactly one of: {', '.join(_CONSTANT_FORMS)}")
    return asarray(node.attribute(forms[0]), dtype=_CONSTANT_FORMS[forms[0]], device=node.device)


def _constant_of_shape(node: OnnxNode) -> Tensor:
    value = node.attribute("value", asarray(0.0))
    return ops.full(node.sizes(0), value.item(), value.dtype, node.device)


def _range(node: OnnxNode) -> Tensor:
    node.ignore("stash_type")  # each element is computed afresh and rounded once, so nothing accumulates
    dtype = node.input(0).dtype
    bounds = [(node.sizes if dtype.is_integer() else node.numbers)(position) for position in range(3)]
    if any(len(bound) != 1 for bound in bounds):
        raise HidetValueError(f"start, limit and delta must be scalars, not {bounds}")
    (start,), (limit,), (delta,) = bounds
    return ops.arange(start, limit, delta, dtype=dtype, device=node.device)


def _shape(node: OnnxNode) -> Tensor:
    sizes = node.input(0).shape[node.attribute("start", 0) : node.attribute("end", None)]
    return ops.from_values(sizes, [len(sizes)], "int64", node.device)


CONVERTERS = [
    OnnxConverter("Constant", _constant),
    OnnxConverter("ConstantOfShape", _constant_of_shape, since=9),
    OnnxConverter("Range", _range, since=11),
    OnnxConverter("Shape", _shape),
    OnnxConverter("Size", lambda node: ops.from_values([node.input(0).size], [], "int64", node.device)),
]
