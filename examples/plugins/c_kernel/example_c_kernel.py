"""An existing C function as an operator. A compiled graph calls it between its kernels, on their own buffers.

No expression for each element can say what a recursive filter does, so this is a host call and has no `Task`. For an
operator that has one, a pattern table calls C with no Python in between: see the example `library`.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from hidet_core import HidetValueError, HostFunction, Tensor, hookimpl
from hidet_core.ir import float32
from hidet_ops import host_call

HIDET_INTERFACE = 2


def biquad(x: Tensor, b: Sequence[float], a: Sequence[float]) -> Tensor:
    """Each row of `x`, filtered by (b0 + b1/z + b2/z²) / (1 + a0/z + a1/z²)."""
    if x.dtype is not float32 or x.ndim != 2 or x.device.kind != "cpu" or (len(b), len(a)) != (3, 2):
        raise HidetValueError(f"biquad takes a float32 matrix on the CPU, then 3 and 2 numbers; x is {x.signature()}")
    return host_call("biquad", [x], [(x.shape, x.dtype)], b=list(b), a=list(a))[0]


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(__file__).with_name("libbiquad.so")))


def _call(inputs: Sequence[Tensor], outputs: Sequence[Tensor], b: list[float], a: list[float]) -> None:
    x, y = inputs[0].numpy(), outputs[0].numpy()
    _library().biquad(
        x.ctypes, y.ctypes, *map(ctypes.c_int64, x.shape), (ctypes.c_float * 3)(*b), (ctypes.c_float * 2)(*a)
    )


@hookimpl
def register_host_function() -> list[HostFunction]:
    return [HostFunction("biquad", _call)]
