"""Gathering constant factors and terms, and with that, batch-norm folding."""

import numpy as np
import pytest

import hidet_ops as ops
from hidet_core import asarray, optimize, recording
from tests.support.graphs import assert_same_results, names, trace, weight


def check(program, expected, *shapes, dtype="float32", values=(), tolerance=2e-5):
    with recording():
        graph = trace(program, *shapes, dtype=dtype)
    optimized = optimize(graph)
    assert names(optimized) == expected.split()
    assert_same_results(graph, optimized, *values, tolerance=tolerance)
    return optimized


def positive(*shape):
    return asarray(np.random.uniform(0.5, 2, shape), dtype="float32")


def batch_norm(x):
    channels = x.shape[1]
    column = [channels] + [1] * (x.ndim - 2)
    return ops.batch_norm_infer(x, weight(channels), positive(channels), 0.25) * weight(*column) + weight(*column)


# Up to 8 channels the coefficients are literals, and beyond that weights.
@pytest.mark.parametrize("filters", [6, 12])
@pytest.mark.parametrize("groups", [1, 2, 6])
@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_batch_norm_after_a_convolution(filters, groups, rank, biased, transposed):
    def program(x):
        if transposed:
            y = ops.conv_transpose(x, weight(6, filters // groups, *[2] * rank), stride=2, groups=groups)
        else:
            y = ops.conv(x, weight(filters, 6 // groups, *[2] * rank), stride=2, groups=groups, padding=1)
        return batch_norm(y + weight(filters, *[1] * rank) if biased else y)

    expected = f"{'ConvTranspose' if transposed else 'Conv'} {'Add' if biased else 'Subtract'}"
    check(program, expected, ["batch", 6, *["n"] * rank])


def test_batch_norm_after_a_matmul():
    check(lambda x: batch_norm(x @ weight(5, 12) + weight(12)), "Matmul Add", ["n", 5])


def test_batch_norm_alone_has_one_multiply():
    check(batch_norm, "Subtract Multiply Add", [2, 12, 3, 3])


def test_shared_weights_stay_right_for_their_other_users():
    w, bias = weight(12, 2, 3, 3), weight(12, 1, 1)
    original = w.numpy().copy()

    def program(x, y):
        return [
            batch_norm(ops.conv(x, w) + bias),
            batch_norm(ops.conv(y, w) + bias),
            ops.conv(x, w, stride=2) + bias,
            w,
        ]

    check(program, "Conv Add Conv Add Conv Add", [1, 2, 5, 5], [1, 2, 4, 4])
    np.testing.assert_array_equal(w.numpy(), original)


def test_folding_only_records_its_work_on_weights():
    w, scale = weight(5, 12), weight(12)
    optimized = check(lambda x: x @ w * scale, "Matmul", [2, 5])
    assert [x for x in optimized.usage_count if not x.is_symbolic()] == [w, scale]


def test_a_factor_of_zero_keeps_nan():
    gain = asarray([2.0, -0.5, 0.0])
    check(lambda x: (x @ weight(2, 3) + 1) * gain, "Matmul Add", [2, 2], values=[[[np.nan, 1], [np.inf, 1]]])


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (lambda x: x @ weight(12, 12) * 0.3, "Matmul"),
        (lambda x: weight(1, 12) * (x @ weight(12, 12, 12)), "Matmul"),
        (lambda x: x @ weight(12) * 3, "Matmul"),
        (lambda x: (x @ weight(12, 12) - weight(12)) / positive(12), "Matmul Subtract"),
        (lambda x: (x @ weight(12, 12) + weight(12, 12)) * weight(12), "Matmul Add"),
        (lambda x: x @ weight(12, 12) * weight(12, 1), "Matmul Multiply"),
        (lambda x: x @ weight(12, 12) * weight(12, 12), "Matmul Multiply"),
        (lambda x: x @ weight(12, 1) * weight(12), "Matmul Multiply"),
        (lambda x: x @ weight(12) * weight(12), "Matmul Multiply"),
        (lambda x: x @ weight(12, 12) * weight(1, 1, 12), "Matmul Multiply"),
        (lambda x: weight(12, 12) @ x * weight(12), "Matmul Multiply"),
        (lambda x: x @ x * weight(12), "Matmul Multiply"),
        (lambda x: (x @ weight(12, 12) + x) * weight(12), "Matmul Add Multiply"),
        (lambda x: (x @ weight(12, 12) + weight(12, 1)) * weight(12), "Matmul Add Multiply"),
        (lambda x: (weight(12) - x @ weight(12, 12)) * weight(12), "Matmul Subtract Multiply"),
        (lambda x: x @ weight(12, 12) * np.inf, "Matmul Multiply"),
        (lambda x: x @ weight(12, 12) / 0, "Matmul Divide"),
        (lambda x: x @ weight(12, 12) * weight(12, dtype="float64"), "Matmul Multiply"),
        (lambda x: [y := x @ weight(12, 12), y * weight(12)], "Matmul Multiply"),
    ],
)
def test_factors_after_a_matmul(program, expected):
    check(program, expected, [12, 12])


@pytest.mark.parametrize("convolve", [ops.conv, ops.conv_transpose])
@pytest.mark.parametrize(
    ("shape", "folds"),
    [((), True), ((1, 4, 1, 1), True), ((4,), False), ((4, 1), False), ((4, 1, 1, 1), False), ((4, 4, 1), False)],
    ids=str,
)
def test_only_a_factor_for_each_filter_goes_into_a_convolution(convolve, shape, folds):
    name = "Conv" if convolve is ops.conv else "ConvTranspose"
    expected = name if folds else f"{name} Multiply"
    check(lambda x: convolve(x, weight(4, 2, 1, 1), groups=2) * weight(*shape), expected, [4, 4, 4, 4])


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (lambda x: 1.5 + (x + 2), "Add"),
        (lambda x: x + 2 - 0.5, "Add"),
        (lambda x: x - 2 + 0.5, "Subtract"),
        (lambda x: x - 2 - 0.5, "Subtract"),
        (lambda x: 3 * (x * 5), "Multiply"),
        (lambda x: x * weight(12) * weight(12, 12), "Multiply"),
        (lambda x: (x * weight(12) + weight(12)) * weight(12) - weight(12), "Multiply Add"),
        (lambda x: 2 - x + 0.5, "Subtract Add"),
        (lambda x: x * weight(12) * weight(12, 1), "Multiply Multiply"),
        (lambda x: x * 3 + weight(12) + weight(12, 1), "Multiply Add Add"),
    ],
)
def test_chains_of_constants(program, expected):
    check(program, expected, [12, 12])


LARGE_MEAN = asarray(np.full(12, 3000.1), dtype="float32")


@pytest.mark.parametrize(
    ("program", "expected", "value"),
    [
        (lambda x: x * 3 + 12582912.0 - 12582912.0, "Multiply Add Subtract", 1.4),
        (lambda x: x * 1000 * 0.001, "Multiply Multiply", 1e37),
        (lambda x: x * 1e-30 * 1e-30, "Multiply Multiply", 1e38),
        (lambda x: x + np.inf - np.inf, "Add Subtract", 1.0),
        (lambda x: (x - LARGE_MEAN) * weight(12), "Subtract Multiply", 3000.2),
        (lambda x: x - LARGE_MEAN + weight(12), "Subtract Add", 3000.2),
        (lambda x: x - 1000 + 0.001, "Subtract Add", 1000.0),
    ],
)
def test_an_order_that_matters_is_kept(program, expected, value):
    check(program, expected, [12], values=[np.full(12, value)], tolerance=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_floats_keep_their_roundings(dtype):
    def program(x):
        return x @ weight(12, 12, dtype=dtype) * 3 + 1 + 2

    check(program, "Matmul Multiply Add Add", [2, 12], dtype=dtype, tolerance=0)


def test_integers_wrap_alike_in_any_order_but_do_not_divide_alike():
    w, values = asarray([[3, -5], [7, 100]], dtype="int8"), [[[100, -7]]]
    check(lambda x: (x @ w + 100) * 5 + 99, "Matmul Add", [1, 2], dtype="int8", values=values, tolerance=0)
    check(lambda x: x @ w / 3, "Matmul Divide", [1, 2], dtype="int8", values=values, tolerance=0)
