"""Changes of element type, the narrow ones included."""

import math

import numpy as np

import hidet_ops as ops
from hidet_core import DataType, HidetTypeError, Tensor, asarray
from hidet_core.ir import float64, int8, int32, uint8
from hidet_onnx.converter import OnnxConverter
from hidet_onnx.converters.arguments import choice
from hidet_onnx.element_types import element_type
from hidet_onnx.narrow import NARROW_TYPES, Narrow, NarrowType
from hidet_onnx.node import OnnxNode
from hidet_ops.bits import BitcastOp


def any_type(number: int) -> DataType | NarrowType:
    return NARROW_TYPES.get(number) or element_type(number)


def type_of(x: Tensor | Narrow) -> DataType | NarrowType:
    return x.type if isinstance(x, Narrow) else x.dtype


def decoded(x: Tensor | Narrow) -> Tensor:
    """The same numbers, as float32, int8 or uint8 if they were narrow."""
    if isinstance(x, Tensor):
        return x
    if x.type.is_float():
        values = np.arange(1 << x.type.bits, dtype=np.uint8).view(x.type.numpy).astype(np.float32)
        return ops.take(asarray(values, device=x.codes.device), x.codes)
    sign = 1 << (x.type.bits - 1)
    return x.codes if x.type.name.startswith("u") else ops.bitwise_xor(x.codes, sign).astype(int8) - sign


def _code(value: float, kind: NarrowType) -> int:
    with np.errstate(all="ignore"):
        return int(np.array(value, np.float32).astype(kind.numpy).view(np.uint8))


def _binade(magnitude: Tensor, lowest: int, highest: int) -> tuple[Tensor, Tensor]:
    """An exponent, and `magnitude` over 2 to its power. Within a rounding error of a power it may be one too high."""
    exponent = ops.clamp(ops.floor(ops.log2(magnitude)), lowest, highest)
    return exponent, magnitude * ops.pow(2.0, -exponent)


def _power_codes(x: Tensor, saturate: bool, round_mode: str) -> Tensor:
    """A float with no sign and no fraction: the code is the exponent plus 127, and 255 is NaN."""
    exponent, ratio = _binade(ops.abs(x), -127, 128)
    step = {"up": ratio > 1, "nearest": ratio >= 1.5, "down": ratio < 1}[round_mode].astype(float64)
    code = ops.clamp(exponent + 127 + (-step if round_mode == "down" else step), 0, 254 if saturate else 255)
    if not saturate:
        code = ops.where(ops.abs(x) < 2.0**-127, 255, code)
    return ops.where(ops.isnan(x), 255, code)


def _float_codes(x: Tensor, kind: NarrowType, saturate: bool) -> Tensor:
    """Codes count the steps up from zero, so a fraction that rounds up carries into the exponent by itself."""
    facts, sign = kind.facts, 1 << (kind.bits - 1)
    exponent, ratio = _binade(ops.abs(x), facts.minexp, facts.maxexp)
    code = (exponent - facts.minexp) * 2**facts.nmant + ops.round(ratio * 2**facts.nmant)
    largest = _code(float(facts.max), kind)
    code = ops.where(code > largest, largest if saturate else _code(math.inf, kind), code)
    negative = ops.logical_or(x < 0, 1 / x < 0)
    if not _code(-0.0, kind):  # the code of minus zero is the one NaN
        negative = ops.logical_and(negative, ops.not_equal(code % sign, 0))
    return ops.where(ops.isnan(x), _code(math.nan, kind), ops.where(negative, code + sign, code))


def converted(x: Tensor, kind: DataType | NarrowType, saturate: bool = True, round_mode: str = "up") -> Tensor | Narrow:
    """Ties go to the even float. Out of a narrow integer's range, an integer wraps and a float gives 0."""
    if isinstance(kind, DataType):
        return x.astype(kind)
    if not kind.is_float():
        if x.dtype.is_float():
            x = ops.where(ops.logical_and(x > kind.facts.min - 1, x < kind.facts.max + 1), x, 0)
        codes = ops.bitwise_and(x.astype(int32), (1 << kind.bits) - 1)
    elif kind.facts.nmant:
        codes = _float_codes(x.astype(float64), kind, saturate)
    else:
        codes = _power_codes(x.astype(float64), saturate, round_mode)
    return Narrow(codes.astype(uint8), kind)


def _cast(node: OnnxNode) -> Tensor | Narrow:
    x = node.any_input(0)
    kind = type_of(node.any_input(1)) if node.op_type == "CastLike" else any_type(node.attribute("to"))
    saturate, round_mode = node.attribute("saturate", 1), choice(node, "round_mode", ["up", "down", "nearest"], "up")
    if isinstance(x, Tensor) and kind is node.declared(0).dtype:  # the standard's own functions are full of these
        return node.declared(0)
    return converted(decoded(x), kind, bool(saturate), round_mode)


def _bit_cast(node: OnnxNode) -> Tensor | Narrow:
    x, kind = node.any_input(0), any_type(node.attribute("to"))
    source = type_of(x)
    if len({each.bits if isinstance(each, NarrowType) else 8 * each.nbytes for each in (source, kind)}) > 1:
        raise HidetTypeError(f"{source} and {kind} do not have the same width")
    bits = BitcastOp(x.codes if isinstance(x, Narrow) else x, kind if isinstance(kind, DataType) else uint8).outputs[0]
    return bits if isinstance(kind, DataType) else Narrow(bits, kind)


CONVERTERS = [
    OnnxConverter("BitCast", _bit_cast, since=26),
    OnnxConverter("Cast", _cast, since=6),
    OnnxConverter("CastLike", _cast, since=15),
]
