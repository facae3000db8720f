import numpy as np
import pytest

import hidet
from hidet import ops


def run_into(graph, arrays, shapes):
    outputs = {}

    def allocate(position, shape):
        outputs[position] = np.empty(shape, graph.outputs[position].dtype.numpy)
        return outputs[position].ctypes.data

    graph.run_into([array.ctypes.data for array in arrays], shapes, allocate)
    return outputs


def test_the_caller_allocates_every_output_that_is_not_donated():
    w, x, state = hidet.symbol([3]), hidet.symbol(["n", 3]), hidet.symbol([3])
    results = [ops.nonzero(x), state + ops.sum(x, 0), x * w]
    graph = hidet.compile(hidet.trace_from(results, [w, x, state]), donate={"input_2": "output_1"})
    weight, total = np.float32([1, 2, 3]), np.zeros(3, np.float32)
    for rows in (2, 0, 5, 2):
        data = np.arange(3 * rows, dtype=np.float32).reshape(rows, 3) % 2
        expected = graph(weight, data, total.copy())
        outputs = run_into(graph, [weight, data, total], [data.shape])
        assert sorted(outputs) == [0, 2]
        for found, wanted in zip([outputs[0], total, outputs[2]], expected, strict=True):
            np.testing.assert_array_equal(found, wanted.numpy(), strict=True)


def test_shapes_and_overlaps_are_checked():
    x, state = hidet.symbol(["n", 3]), hidet.symbol([3])
    graph = hidet.compile(hidet.trace_from([state + ops.sum(x, 0)], [x, state]), donate={"input_1": "output_0"})
    data = np.ones((2, 3), np.float32)
    with pytest.raises(hidet.HidetValueError, match="size 2 on axis 1"):
        run_into(graph, [data, data[0].copy()], [(3, 2)])
    with pytest.raises(hidet.HidetValueError, match="overlaps"):
        run_into(graph, [data, data[1]], [data.shape])
