"""The rules that lead every kind of matmul to the packed one."""

from hidet_core import Operator, ResolveRule, Target, Tensor
from hidet_core.ir import float32, int8, int32
from hidet_cpu_schedules.encoding import Encoding
from hidet_cpu_schedules.integers import byte_operands, in_native_type
from hidet_cpu_schedules.matmul import packed_matmul
from hidet_cpu_schedules.packing import as_stored
from hidet_ops.matmul import MatmulOp
from hidet_ops.quant import GroupedIntegerMatmulOp, QuantizedMatmulOp
from hidet_ops.transform import TransposeOp


def computes_in_float32(op: Operator) -> bool:
    """Products of 16-bit floats are summed in float32 in any case, so widening their operands changes nothing."""
    dtype = op.outputs[0].dtype
    return dtype.is_float() and dtype.nbytes <= float32.nbytes


def transposed_from(b: Tensor) -> Tensor | None:
    """The tensor whose last two axes were swapped to give `b`."""
    swap = (*range(b.ndim - 2), b.ndim - 1, b.ndim - 2)
    return b.op.inputs[0] if isinstance(b.op, TransposeOp) and tuple(b.op.attrs["axes"]) == swap else None


def _matmul(op: Operator, target: Target) -> Tensor | None:
    (a, b), (c,) = op.inputs, op.outputs
    if b.ndim == 1 or b.shape[-1] == 1:  # it would fill one lane of a panel; the generic kernel vectorises along it
        return None
    if operands := byte_operands(op):
        levels, shift = in_native_type(operands[0], operands[0].dtype, target)
        product = packed_matmul(levels, operands[1], c.shape, target, Encoding(levels.dtype, int8))
        return product - shift * b.sum(-2, a.ndim > 1) if shift else product
    if not computes_in_float32(op):
        return None
    stored = as_stored(b)
    return packed_matmul(a, stored, c.shape, target, Encoding(b=stored.dtype))


def _quantized_matmul(op: Operator, target: Target) -> Tensor | None:
    (a, levels, scales), (c,) = op.inputs, op.outputs
    if not computes_in_float32(op) or levels.shape[0] == 0:
        return None
    nibbles, groups = op.attrs["bits"] == 4, scales.shape[0]
    if groups == 1:  # the scales can wait for the epilogue
        return packed_matmul(a, levels, c.shape, target, Encoding(b=int8, nibbles=nibbles)) * scales[0]
    encoding = Encoding(b=int8, nibbles=nibbles, group=levels.shape[0] // groups)
    return packed_matmul(a, levels, c.shape, target, encoding, scales)


def _grouped_integer_matmul(op: Operator, target: Target) -> Tensor | None:
    (a, scales, b), (c,) = op.inputs, op.outputs
    levels, shift = in_native_type(a, a.dtype, target, grouped=True)
    encoding = Encoding(levels.dtype, int8, group=b.shape[0] // scales.shape[-1])
    if not encoding.group or encoding.group % encoding.steps:
        return None
    product = packed_matmul(levels, b, c.shape, target, encoding, scales)
    if not shift:
        return product
    sums = b.astype(int32).reshape([scales.shape[-1], encoding.group, b.shape[1]]).sum(1)
    return product - packed_matmul(scales, sums * shift, c.shape, target)


_LOWERINGS = {MatmulOp: _matmul, QuantizedMatmulOp: _quantized_matmul, GroupedIntegerMatmulOp: _grouped_integer_matmul}


def pack_product(op: Operator, target: Target) -> Tensor | None:
    """The result of any kind of matmul by the packed one, unless that does not suit it."""
    lower = next((lower for kind, lower in _LOWERINGS.items() if isinstance(op, kind)), None)
    result = None if lower is None else lower(op, target)
    return None if result is None else result.astype(op.outputs[0].dtype)


class PackMatmul(ResolveRule):
    backend = "cpu"

    def __init__(self, phase: str) -> None:
        self.phase = phase

    def resolve(self, op: Operator) -> list[Tensor] | None:
        result = pack_product(op, self.get_config("target"))
        return None if result is None else [result]


# The quantised products are claimed before the rule that would dequantise them.
RULES: list[tuple[type[Operator], ResolveRule]] = [
    (kind, PackMatmul("packing" if kind is MatmulOp else "algorithm")) for kind in _LOWERINGS
]
