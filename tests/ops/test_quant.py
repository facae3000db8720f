import numpy as np
import pytest

import hidet_ops as ops
from hidet_core import HidetTypeError, HidetValueError, symbol
from tests.support.operators import check_operator, randn


@pytest.mark.parametrize(("dtype", "dims"), [("int8", -1), ("int16", (0, 2))])
def test_quantize_and_back(dtype, dims):
    def fn(w):
        q, scale = ops.symmetric_quantize(w, dtype, dims)
        return q, scale, ops.symmetric_dequantize(q, scale, dims)

    def reference(w):
        scale = abs(w).max(dims, keepdims=True) / np.iinfo(dtype).max
        q = np.nan_to_num(np.round(w / scale)).astype(dtype)
        return q, scale.squeeze(dims), q * scale

    w = randn(2, 3, 8)
    w[:, 1] = 0
    check_operator(fn, reference, w)


def test_errors():
    with pytest.raises(HidetTypeError, match="int8 or int16, not uint8"):
        ops.symmetric_quantize(symbol([2, 3]), "uint8")
    with pytest.raises(HidetValueError, match=r"scale of shape \[2\], not \[3\]"):
        ops.symmetric_dequantize(symbol([2, 3], "int8"), symbol([3]))
