"""Products of 8-bit operands, which a graph spells as int32 products of casts."""

from hidet_core import DataType, Operator, Target, Tensor
from hidet_core.ir import int8, int16, int32, uint8
from hidet_ops.transform import CastOp


def byte_operands(op: Operator) -> tuple[Tensor, Tensor] | None:
    """The operands before their casts, if they are 8-bit and the right one is signed."""
    if op.outputs[0].dtype is not int32 or not all(isinstance(x.op, CastOp) and x.dtype is int32 for x in op.inputs):
        return None
    a, b = (x.op.inputs[0] for x in op.inputs)
    return (a, b) if a.dtype in (int8, uint8) and b.dtype is int8 else None


def in_native_type(a: Tensor, given: DataType, target: Target, *, grouped: bool = False) -> tuple[Tensor, int]:
    """The `given` levels in the type that the target's dot product takes, and what that has added to each of them."""
    # x86 can multiply pairs of int16. Their tile takes every register, and leaves none for a group's scales.
    if target.vector_bytes >= 32 and "unsigned_dot" not in target.features and not grouped:
        return a.astype(int16), 0
    native = uint8 if "unsigned_dot" in target.features else int8 if "signed_dot" in target.features else given
    shift = int(native.lowest - given.lowest)
    return (a.astype(int32) + shift if shift else a).astype(native), shift
