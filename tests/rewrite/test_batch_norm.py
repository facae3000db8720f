"""Batch norms take one factor, and all other constants stay in the model's order."""

import numpy as np
import pytest

import hidet_ops as ops
from hidet_core import asarray, optimize, recording
from tests.support.graphs import assert_same_results, names, trace, weight


def check(program, expected, *shapes, values=(), tolerance=2e-5):
    with recording():
        graph = trace(program, *shapes)
    optimized = optimize(graph)
    assert names(optimized) == expected.split()
    assert_same_results(graph, optimized, *values, tolerance=tolerance)


def filled(value, at=slice(None)):
    """A weight: twelve elements are too many for a rule to read."""
    array = np.ones(12, np.float32)
    array[at] = value
    return asarray(array)


def batch_norm(x, variance=None, epsilon=0.25):
    channels = x.shape[1]
    column, variance = [channels] + [1] * (x.ndim - 2), ops.abs(weight(channels)) if variance is None else variance
    return ops.batch_norm_infer(x, weight(channels), variance, epsilon) * weight(*column) + weight(*column)


@pytest.mark.parametrize("rank", [1, 2])
def test_a_batch_norm_has_one_multiply(rank):
    def program(x):
        return batch_norm(ops.conv(x, weight(12, 6, *[2] * rank), padding=1))

    check(program, "Conv Subtract Multiply Add", ["batch", 6, *["n"] * rank])


def test_a_factor_for_each_row_is_not_joined_to_one_for_each_column():
    check(lambda x: x * ops.rsqrt(ops.abs(weight(12, 1))) * weight(12), "Multiply Multiply", [12, 12])


@pytest.mark.parametrize(
    "product",
    [
        lambda x: x @ weight(12, 12),
        lambda x: ops.conv(x.unsqueeze(2), weight(12, 12, 1)).squeeze(2),
        lambda x: ops.conv_transpose(x.unsqueeze(2), weight(12, 12, 1)).squeeze(2),
        lambda x: x * weight(12) + weight(12),
    ],
)
@pytest.mark.parametrize(
    "factor",
    [
        lambda y: y * filled(np.inf, 3),
        lambda y: (y + weight(12)) / filled(0, 3),
        lambda y: batch_norm(y, filled(0, 3), epsilon=0),
    ],
)
def test_an_infinite_factor_makes_no_nan(product, factor):
    with recording():
        graph = trace(lambda x: factor(product(x)), [4, 12])
    y = optimize(graph)(weight(4, 12)).numpy()
    assert np.isinf(y[:, 3]).all() and np.isfinite(np.delete(y, 3, 1)).all()


@pytest.mark.parametrize(
    ("program", "expected", "value"),
    [
        (lambda x: x * 3 + 12582912.0 - 12582912.0, "Multiply Add Subtract", 1.4),
        (lambda x: x * 1000 * 0.001, "Multiply Multiply", 1e37),
        (lambda x: x * filled(1e30) * filled(1e30), "Multiply Multiply", 0.0),
        (lambda x: x + np.inf - np.inf, "Add Subtract", 1.0),
        (lambda x: (x * filled(2) - filled(2e6)) * filled(1 / 3), "Multiply Subtract Multiply", 1e6 + 0.5),
        (lambda x: x * filled(2) - filled(2e6) + filled(0.01), "Multiply Subtract Add", 1e6),
        (lambda x: (x @ asarray(np.eye(12, dtype="f")) - filled(1e6)) / 3, "Matmul Subtract Divide", 1e6 + 0.5),
        (lambda x: x - 2 + 1e-9, "Subtract Add", 2.0),
        (lambda x: 1 / (x + 0), "Add Divide", -0.0),
    ],
)
def test_the_order_of_constants_is_kept(program, expected, value):
    check(program, expected, [12], values=[np.full(12, value)], tolerance=0)
