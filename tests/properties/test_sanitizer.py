"""The sanitiser finds faults that are planted in a schedule, and that a plain run would hide."""

import numpy as np
import pytest

import hidet_ops as ops
from hidet_core import symbol
from hidet_lang import grid, script, workspace
from hidet_lang.types import f32
from tests.properties.sanitizer import SanitizerReport, sanitized
from tests.support.kernels import build_scripted


def run_copy(read=0, scratch=0, write=0):
    """Copies an inner tensor to another by way of scratch memory, with each access so many elements too far."""

    def copy(x, y):
        @script
        def kernel() -> None:
            first, second = workspace(f32, x.shape), workspace(f32, x.shape)
            for i in grid(x.shape[0], attrs="v"):
                first[i + scratch] = x[i + read]
                second[i] = 1.0
            for i in grid(x.shape[0], attrs="v"):
                y[i + write] = first[i] * second[i]

        return kernel

    x = symbol(["n"])
    with sanitized():
        compiled = build_scripted(copy, [x], x.shape, before=ops.negative, after=lambda y: -ops.barrier(y))
        return compiled(np.arange(21, dtype=np.float32)).tolist()


def test_a_sound_kernel_passes():
    assert run_copy() == list(range(21))


@pytest.mark.parametrize("fault", ["read", "scratch", "write"])
def test_one_element_too_far_is_reported(fault):
    with pytest.raises(SanitizerReport, match=r"(?s)scripted.*AddressSanitizer: heap-buffer-overflow"):
        run_copy(**{fault: 1})
