"""The types that a model declares for its inputs and outputs."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

from attrs import evolve
from onnx import TypeProto, ValueInfoProto

from hidet_core import HidetValueError, UnsupportedError
from hidet_core.ir import Dim, Symbol, uint8
from hidet_onnx.element_types import element_type
from hidet_onnx.graph import ValueType
from hidet_onnx.limits import MAX_RANK, check_limit
from hidet_onnx.narrow import NARROW_TYPES
from hidet_onnx.node import blaming

# Exporters write these for a size that they know nothing of, so two of them need not be equal.
_NO_NAMES = "", "?", "-1", "None"


def value_type(proto: TypeProto, unnamed: Callable[[int], Dim] | None = None) -> ValueType:
    """`unnamed` gives the size of an axis that has neither number nor name. Without it, such a shape is left open."""
    match kind := proto.WhichOneof("value"):
        case None:
            return ValueType()
        case "sequence_type":
            inner = value_type(proto.sequence_type.elem_type, unnamed)
            return evolve(inner, containers=("sequence", *inner.containers))
        case "optional_type":
            inner = value_type(proto.optional_type.elem_type, unnamed)
            return evolve(inner, containers=("optional", *inner.containers))
        case "tensor_type":
            tensor = proto.tensor_type
        case _:
            raise UnsupportedError(f"its type is {kind.removesuffix('_type')}, which is not supported")
    narrow = NARROW_TYPES.get(tensor.elem_type)
    dtype = uint8 if narrow else element_type(tensor.elem_type) if tensor.elem_type else None
    check_limit(len(tensor.shape.dim), MAX_RANK, "its rank")
    sizes: list[Dim] = []
    for axis, dim in enumerate(tensor.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            sizes.append(int(dim.dim_value))
        elif dim.dim_param not in _NO_NAMES:
            sizes.append(Symbol(dim.dim_param))
        elif unnamed is None:
            return ValueType(dtype, narrow=narrow)
        else:
            sizes.append(unnamed(axis))
    return ValueType(dtype, tuple(sizes) if tensor.HasField("shape") else None, narrow=narrow)


def input_types(declared: Sequence[ValueInfoProto], *, required: bool) -> dict[str, ValueType]:
    """The model's own inputs are `required` to have a type, and each of their unnamed sizes is a symbol of its own."""
    taken = {dim.dim_param for value in declared for dim in value.type.tensor_type.shape.dim}

    def fresh(stem: str, axis: int) -> Dim:
        name = next(name for n in itertools.count() if (name := f"{stem}_dim{axis}" + "_" * n) not in taken)
        taken.add(name)
        return Symbol(name)

    inputs = {}
    for value in declared:
        with blaming(f"the input {value.name!r}"):
            if value.name in inputs:
                raise HidetValueError("it is declared twice")
            inputs[value.name] = value_type(value.type, partial(fresh, value.name) if required else None)
            if required and inputs[value.name].dtype is None:
                raise HidetValueError("it has no type")
    return inputs
