"""The types of scripts: `f32` is a scalar, `f32[m, n]` a tensor, `~f32` a pointer and `f32.vector(8)` a vector."""

from hidet_core.ir import bfloat16 as bf16
from hidet_core.ir import boolean
from hidet_core.ir import float16 as f16
from hidet_core.ir import float32 as f32
from hidet_core.ir import float64 as f64
from hidet_core.ir import int8 as i8
from hidet_core.ir import int16 as i16
from hidet_core.ir import int32 as i32
from hidet_core.ir import int64 as i64
from hidet_core.ir import uint8 as u8
from hidet_core.ir import uint16 as u16
from hidet_core.ir import uint32 as u32
from hidet_core.ir import uint64 as u64
from hidet_lang.tensors import tensor_pointer

__all__ = [
    "bf16",
    "boolean",
    "f16",
    "f32",
    "f64",
    "i8",
    "i16",
    "i32",
    "i64",
    "tensor_pointer",
    "u8",
    "u16",
    "u32",
    "u64",
]
