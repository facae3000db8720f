"""ONNX's numbers for element types."""

from hidet_core import DataType, UnsupportedError, data_type
from hidet_onnx.narrow import NARROW_TYPES

_SUPPORTED = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
}


def element_type(number: int) -> DataType:
    if number in _SUPPORTED:
        return data_type(_SUPPORTED[number])
    from onnx import TensorProto  # noqa: PLC0415 - converters can be listed where onnx is not installed

    name = TensorProto.DataType.Name(number) if number in TensorProto.DataType.values() else number
    if name == "STRING":
        raise UnsupportedError("the element type STRING is not supported, since text is out of scope")
    if number in NARROW_TYPES:
        raise UnsupportedError(f"the element type {name} is supported only in casts and quantisation")
    known = ", ".join(_SUPPORTED.values())
    raise UnsupportedError(f"the element type {name} is not supported; expected one of: {known}")


def element_number(dtype: DataType) -> int:
    return next(number for number, name in _SUPPORTED.items() if name == dtype.name)
