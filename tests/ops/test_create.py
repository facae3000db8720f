import numpy as np
import pytest

import hidet_ops as ops
from hidet_core import Guards, HidetValueError, asarray, known_values, optimize, symbol, trace_from
from hidet_core.ir import as_dim
from tests.support.operators import check_operator, randn


def test_tensors_made_from_sizes():
    def fn(x):
        n = x.shape[0]
        fills = [ops.full([n, 2], 1.5), ops.full([2], n), ops.full([], n + 1, "float16"), ops.full([n], True)]
        ranges = [ops.arange(n), ops.arange(n, -2, -3, dtype="int32"), ops.arange(2, n, 2), ops.arange(0, 9, n + 1)]
        return [fills, ranges, ops.arange(0.5, n, 0.75), ops.from_values([n, 3, 2 * n, 0, -1, n + 1], [2, 3])]

    def reference(x):
        n = x.shape[0]
        fills = [np.full([n, 2], 1.5, np.float32), np.full(2, n), np.float16(n + 1), np.full(n, True)]
        ranges = [np.arange(n), np.arange(n, -2, -3, np.int32), np.arange(2, n, 2), np.arange(0, 9, n + 1)]
        return [fills, ranges, np.arange(0.5, n, 0.75, np.float32), np.array([[n, 3, 2 * n], [0, -1, n + 1]])]

    check_operator(fn, reference, randn(7), shapes=[["n"]], more=[[randn(0)], [randn(1)]])


def test_arithmetic_on_a_shape_is_known_while_compiling():
    batch, tokens = symbol(["batch", "tokens"]).shape
    shape = ops.from_values([batch, tokens, 384], [3])
    merged = ops.take(shape, asarray([0])) * shape[1:2]
    result = ops.concat([merged, shape[-1].unsqueeze(0) / 12, ops.prod(shape, 0, True)], 0)
    assert list(map(as_dim, known_values(result))) == [as_dim(batch * tokens), 32, as_dim(batch * tokens * 384)]


@pytest.mark.parametrize("carrier", [lambda x: x, lambda x: asarray([1.0])], ids=["input", "constant"])
def test_an_assumption_is_free_and_survives_optimisation(carrier):
    x, guards = symbol(["n"]), Guards()
    guards.require(x.shape[0] <= 2, "n is at most 2")
    assumed = ops.assume(carrier(x), guards)
    assert assumed.op.task.is_view
    compiled = optimize(trace_from(assumed + x, x)).build()
    assert compiled(asarray([1.0, 1.0])).tolist() == [2, 2]
    with pytest.raises(HidetValueError, match="n is at most 2"):
        compiled(asarray(randn(3)))


def test_an_operator_without_inputs_keeps_its_device():
    assert str(ops.full(["n"], 0, device="other:1").device) == "other:1"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.arange(0, 3, 0), "cannot be 0"),
        (lambda: ops.arange(float("inf")), "finite bounds"),
        (lambda: ops.full([-1], 0), "negative size"),
        (lambda: ops.full([1], 300, "int8"), "does not fit"),
        (lambda: ops.from_values([1, 2], [3]), r"2 values cannot fill the shape \[3\]"),
    ],
)
def test_errors(make, message):
    with pytest.raises(HidetValueError, match=message):
        make()
