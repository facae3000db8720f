import numpy as np
import pytest

import hidet_ops as ops
from hidet_core import asarray, compile, symbol, trace_from
from hidet_core.ir import cast, if_then_else
from hidet_lang import grid, script
from tests.support.kernels import run_scripted


@pytest.mark.parametrize(
    ("after", "reference"),
    [
        (
            lambda y: ops.pad(y, [0, 0, 1, 1, 0, 0, 1, 1], "reflect"),
            lambda y: np.pad(y, [(0, 0)] * 2 + [(1, 1)] * 2, "reflect"),
        ),
        (lambda y: ops.tile(y, [1, 1, 2, 2]), lambda y: np.tile(y, [1, 1, 2, 2])),
        (lambda y: ops.relu(ops.flatten(y, 1)), lambda y: np.maximum(y.reshape(1, -1), 0)),
    ],
    ids=["pad", "tile", "flatten"],
)
@pytest.mark.parametrize("mode", ["half_pixel", "align_corners"])
def test_a_division_of_one_lane_stays_in_its_loop(after, reference, mode):
    def resized(x):
        return ops.resize2d(x, size=[28, 28], method="linear", coordinate_transformation_mode=mode)

    x, given = symbol([1, 16, 14, 14]), asarray(np.random.default_rng(0).normal(size=(1, 16, 14, 14)), dtype="float32")
    result = compile(trace_from(after(resized(x)), [x]))(given)
    np.testing.assert_allclose(result.numpy(), reference(resized(given).numpy()), rtol=1e-5, atol=1e-6)


def test_a_gather_that_both_sides_of_a_choice_use_stays_in_its_loop():
    def write(x, root, y):
        def gathered(j):
            return x[cast((root[j] + 1) * (root[j] + 1), "int64")]

        @script
        def kernel():
            for i, j in grid(2, 16, attrs=".v"):
                y[i, j] = if_then_else(i > 0, gathered(j) + 1, gathered(j) * 2)

        return kernel

    x, root = np.arange(32, dtype="float32"), np.arange(16, dtype="float32") % 4
    picked = (root + 1) ** 2
    np.testing.assert_array_equal(run_scripted(write, [x, root], [2, 16]), [picked * 2, picked + 1])
