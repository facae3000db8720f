"""How CUDA C spells scalars, with the help of scalar.cuh. A 16-bit float is a struct that converts to float."""

import numpy as np

from hidet_core import DataType, UnsupportedError
from hidet_core.ir import Const, float16, float32, float64
from hidet_cuda.codegen.ranges import is_narrow
from hidet_lang.ir import Scalars, is_half

_TEMPLATES = ("div", "fmod", "floordiv", "mod", "shl", "shr", "pow")


class CudaScalars(Scalars):
    maths = ""

    def value_type(self, dtype: DataType) -> str:
        if dtype.lanes > 1:
            raise UnsupportedError(f"CUDA has no vector type {dtype}; a 'v' loop makes wide loads and stores")
        return dtype.short_name if is_half(dtype) else super().value_type(dtype)

    def memory_type(self, dtype: DataType) -> str:
        return self.value_type(dtype) if is_half(dtype) else super().memory_type(dtype)

    def from_memory(self, dtype: DataType, element: str) -> str:
        return element if is_half(dtype) else super().from_memory(dtype, element)

    def to_memory(self, dtype: DataType, value: str) -> str:
        return value

    def constant(self, node: Const) -> str:
        if is_half(node.dtype):
            return f"{node.dtype.short_name}{{{np.array(node.value, node.dtype.numpy).view(np.uint16):#06x}}}"
        if is_narrow(node):
            return str(node.value) if node.value >= 0 else f"({node.value})"
        return super().constant(node)

    def rounded(self, dtype: DataType, text: str) -> str:
        return f"{dtype.short_name}::round({text})" if is_half(dtype) else super().rounded(dtype, text)

    def conversion(self, source: DataType, dtype: DataType, x: str) -> str:
        if source is float64 and dtype is float16:
            return f"f16::round_double({x})"
        return self.rounded(dtype, f"(float){x}") if is_half(dtype) else super().conversion(source, dtype, x)

    def reinterpretation(self, source: DataType, dtype: DataType, x: str) -> str:
        return self.from_memory(dtype, f"hidet_bitcast<{self.memory_type(dtype)}, {self.memory_type(source)}>({x})")

    def operation(self, op: str, operand: DataType, result: DataType, args: list[str]) -> str:
        listed = ", ".join(args)
        if not operand.is_float() and op in _TEMPLATES:
            c_type = "uint8_t" if operand.is_boolean() else self.value_type(operand)
            return f"(({self.value_type(result)})hidet_{op}<{c_type}>({listed}))"
        if op in ("min", "max") and operand is float32:
            return f"hidet_{op}({listed})"
        if op in ("mod", "floordiv"):
            function = f"hidet_float_mod<{'double' if operand is float64 else 'float'}>" if op == "mod" else None
            return self.conversion(float32, result, f"{function or 'hidet_float_floordiv'}({listed})")
        return super().operation(op, operand, result, args)
