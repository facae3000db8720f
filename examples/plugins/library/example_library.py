"""A whole library target: `hidet.compile(model, libraries=["example_library"])` runs its GEMMs on OpenBLAS."""

import ctypes

from hidet_core import TensorPattern, hookimpl, op_pattern
from hidet_core.ir import float32
from hidet_offload import Invocation, LibraryCall, Match, PatternTable
from hidet_ops.matmul import MatmulOp

HIDET_INTERFACE = 2
ROW_MAJOR, AS_STORED = 101, 111


def load() -> ctypes.CDLL:
    import scipy_openblas32  # noqa: PLC0415 - only once a graph asks for it

    library: ctypes.CDLL = scipy_openblas32.dll
    library.scipy_cblas_sgemm.restype = None  # it returns no status
    return library


def check(match: Match) -> str | None:
    a, b = match.inputs
    if a.dtype is not float32 or b.dtype is not float32:
        return "sgemm takes float32"
    return None if b.ndim == 2 else "the right operand is not one matrix"


def lower(call: LibraryCall) -> list[Invocation]:
    (a, b), (c,) = call.inputs, call.outputs
    k, n = b.shape
    if max(m := a.size // k, n, k) >= 2**31:
        raise ValueError("this build of OpenBLAS has 32-bit sizes")
    one, zero = ctypes.c_float(1), ctypes.c_float(0)
    sgemm = call.library.scipy_cblas_sgemm
    return [Invocation(sgemm, ROW_MAJOR, AS_STORED, AS_STORED, m, n, k, one, a, k, b, n, zero, c, n)]


@hookimpl(optionalhook=True)  # the plugin "offload" specifies it, and may be switched off
def register_pattern_table() -> list[PatternTable]:
    gemm = op_pattern(MatmulOp, TensorPattern.tensors(2))
    return [PatternTable("example_library", [("example_library.sgemm", gemm, check, lower)], load=load)]
