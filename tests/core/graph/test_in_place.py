"""A scatter writes into its base wherever nothing else needs the old values."""

import numpy as np
import pytest

import hidet_ops as ops
from hidet_core import HidetIndexError, asarray, compile, symbol, trace_from
from tests.support.operators import randn


def _compiled(fn, **options):
    inputs = [symbol([2, 3, "capacity", 20]), symbol(["n"], "int64"), symbol([2, 3, "n", 20])]
    graph = trace_from(fn(*inputs), inputs)
    return compile(graph, **options)


def _feeds():
    cache, positions, new = randn(2, 3, 9, 20), np.array([7, -9]), randn(2, 3, 2, 20)
    expected = cache.copy()
    expected[:, :, positions] = new
    return {"input_0": cache, "input_1": positions, "input_2": new}, expected


def _copies(compiled):
    return sum(kernel.name == "copy" for kernel in compiled.kernels)


def test_a_donated_cache_is_updated_through_views_and_read_in_place():
    def step(cache, positions, new):
        flat = ops.scatter_points(cache.reshape([6, -1, 20]), [positions], (new * 1.0).reshape([6, -1, 20]), 1)
        twice = ops.scatter(flat.reshape(cache.shape), positions.reshape([1, 1, -1, 1]), new, 2)
        return [twice, ops.sum(twice, [2])]

    compiled, (feeds, expected) = _compiled(step, donate={"input_0": "output_0"}), _feeds()
    updated, total = compiled.run(feeds).values()
    assert _copies(compiled) == 0 and compiled.graph_execution.slots == ()
    assert np.shares_memory(updated, feeds["input_0"])
    np.testing.assert_array_equal(updated, expected)
    np.testing.assert_allclose(total, expected.sum(2), 1e-5, 1e-5)

    again = asarray(np.zeros_like(expected))
    compiled.compiled_tasks[1](asarray(feeds["input_1"].reshape(1, 1, 2, 1)), asarray(feeds["input_2"]), again)
    np.testing.assert_array_equal(again.numpy()[:, :, [7, 0]], feeds["input_2"])

    with pytest.raises(HidetIndexError):
        compiled.run(feeds | {"input_1": np.array([9, -10])})
    np.testing.assert_array_equal(feeds["input_0"], expected)


def test_an_input_that_is_not_donated_is_copied_and_an_intermediate_is_not():
    def step(cache, positions, new):
        return [ops.scatter_points(x, [positions], new, 2) for x in (cache, ops.relu(cache))]

    compiled, (feeds, expected) = _compiled(step), _feeds()
    before = feeds["input_0"].copy()
    plain, rectified = compiled.run(feeds).values()
    assert _copies(compiled) == 1
    np.testing.assert_array_equal(feeds["input_0"], before)
    np.testing.assert_array_equal(plain, expected)
    np.testing.assert_array_equal(rectified[:, :, 1:7], np.maximum(before, 0)[:, :, 1:7])


def test_old_values_that_are_still_needed_survive_a_donation():
    def step(cache, positions, new):
        swapped = ops.scatter_points(cache, [positions], ops.take(cache, positions[::-1], 2), 2)
        return [swapped, ops.sum(swapped - cache, [0, 1, 3])]

    feeds, _ = _feeds()
    before = feeds["input_0"].copy()
    swapped, change = _compiled(step, donate={"input_0": "output_0"}).run(feeds).values()
    expected = before[:, :, [7, 1, 2, 3, 4, 5, 6, 0, 8]]
    np.testing.assert_array_equal(swapped, expected)
    np.testing.assert_allclose(change, (expected - before).sum((0, 1, 3)), 1e-4, 1e-4)
