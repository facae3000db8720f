"""A stand-in library for tests of offloading. Its functions are NumPy behind C function pointers."""

import ctypes

import numpy as np
import pytest

from hidet_offload import Invocation, PatternTable
from hidet_offload.pattern_table import PATTERN_TABLES


def view(operand, address):
    flat = np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), [operand.size])
    return np.lib.stride_tricks.as_strided(flat, operand.shape, [4 * stride for stride in operand.strides])


def computing(function, status=0):
    """A lowering that stores `function(*inputs)`, which is a tuple if there are several outputs. It notes its calls."""

    def lowering(call):
        operands = [*call.inputs, *call.outputs]

        @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(operands))
        def native(*addresses):
            arrays = list(map(view, operands, addresses))
            results = function(*arrays[: len(call.inputs)])
            for y, result in zip(arrays[len(call.inputs) :], results if call.outputs[1:] else [results], strict=True):
                y[...] = result
            return status

        lowering.calls.append(call)
        return [Invocation(native, *operands)]

    lowering.calls = []
    return lowering


@pytest.fixture
def install(scratch_registry):
    """`install(row, ...)` registers the table `toy`."""

    def register(*rows, name="toy", **options):
        scratch_registry.add(PATTERN_TABLES, PatternTable(name, rows, **options))

    return register
