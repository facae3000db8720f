import numpy as np
import pytest

from hidet_core import Device, TensorSpec, data_type
from hidet_core.runtime import Step
from hidet_tuning.measure import _difference, _GuardedOutput


@pytest.mark.parametrize(
    ("dtype", "expected", "near", "far"),
    [
        ("float32", [1, 0, np.nan, -np.inf], [1.00001, 1e-5, np.nan, -np.inf], [1, 0, 0, -np.inf]),
        ("float32", [1e-9, 0], [1e-9, 1e-14], [1e-9, 1e-10]),
        ("float32", 1, 1.00001, 1.001),
        ("float64", [1], [1 + 1e-13], [1 + 1e-7]),
        ("bfloat16", [1], [1.008], [1.1]),
        ("int64", [1 << 60], [1 << 60], [(1 << 60) + 1]),
        ("boolean", [True], [True], [False]),
    ],
)
def test_rounding_is_allowed_and_no_more(dtype, expected, near, far):
    dtype = data_type(dtype)
    step = Step("step", "", (), 0, (), (), outputs=(TensorSpec("y", dtype, ()),))
    expected, near, far = (np.array(values, dtype.numpy) for values in (expected, near, far))
    assert _difference(near, expected, step) is None
    assert _difference(far, expected, step).startswith("1 of ")


@pytest.mark.parametrize("offset", [-1, 12])
def test_a_store_beside_an_output_shows(offset):
    output = _GuardedOutput(TensorSpec("y", data_type("float32"), (3,)), {}, Device("cpu"))
    assert np.isnan(output.read()).all()
    storage = output.tensor.storage
    storage.owner[storage.address - storage.owner.ctypes.data + offset] = 0
    assert output.read() is None
