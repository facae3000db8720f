import itertools

import numpy as np
import pytest

import hidet_core
import hidet_ops as ops
from hidet_core import FlowGraph, HidetValueError, asarray, symbol, trace_from
from hidet_core.ir import Symbol


def randn(*shape):
    return np.random.randn(*shape).astype(np.float32)


def test_every_output_has_memory_of_its_own():
    x, unused, w = symbol(["n", 4]), symbol([2]), asarray(randn(3, 4))
    y = ops.exp(x)
    compiled = trace_from([y, y, ops.flatten(y), x, w, w, ops.flatten(x)], [x, unused]).build()
    array = randn(3, 4)
    outputs = [output.numpy() for output in compiled(array, randn(2))]
    expected = [np.exp(array), np.exp(array), np.exp(array).ravel(), array, w.numpy(), w.numpy(), array.ravel()]
    later = [output.numpy() for output in compiled(array + 1, randn(2))]
    for found, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-6, strict=True)
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([*outputs, *later, array, w.numpy()], 2))


def test_graphs_with_no_inputs_or_no_outputs():
    assert FlowGraph(outputs=[]).build().run({}) == {}
    assert FlowGraph([asarray([1, 2])]).build()().tolist() == [1, 2]


def test_a_size_that_no_input_decides_is_refused():
    with pytest.raises(HidetValueError, match="the size 'k', which no input's shape decides"):
        trace_from(symbol([3]) + ops.sum(ops.full([Symbol("k")], 1.0), [0])).build()


def donating(fn, donate):
    a, b = symbol(["n", "n"]), symbol(["n", "n"])
    return hidet_core.compile(trace_from(fn(a, b), [a, b]), donate=donate)


@pytest.mark.parametrize(
    ("fn", "copies"),
    [
        (lambda a, b: [a * b + 1], 0),
        (lambda a, b: [ops.softmax(b, -1)], 0),
        (lambda a, b: [a], 0),
        (lambda a, b: [a + ops.transpose(a)], 1),
        (lambda a, b: [a @ b], 1),
        (lambda a, b: [y := a + b, ops.sum(a * ops.barrier(y), [0])], 1),
        (lambda a, b: [a + b, a], 2),
    ],
)
def test_a_donated_input_is_overwritten_and_copied_only_if_it_must_be(fn, copies):
    compiled, a, b = donating(fn, {"input_0": "output_0"}), randn(40, 40), randn(40, 40)
    expected = [y.numpy() for y in fn(asarray(a.copy()), asarray(b))]
    outputs = list(compiled.run({"input_0": a, "input_1": b}).values())
    assert np.shares_memory(outputs[0], a)
    for found, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)
    assert [kernel.name for kernel in compiled.kernels].count("copy") == copies


def test_two_donated_inputs_can_swap():
    a, b = np.zeros((2, 2), np.float32), np.ones((2, 2), np.float32)
    donating(lambda a, b: [b, a], {"input_0": "output_0", "input_1": "output_1"})(a, b)
    assert (a.tolist(), b.tolist()) == ([[1, 1], [1, 1]], [[0, 0], [0, 0]])


def test_donations_that_cannot_work():
    with pytest.raises(HidetValueError, match="'input_2', which is not an input"):
        donating(ops.add, {"input_2": "output_0"})
    with pytest.raises(HidetValueError, match="cannot donate"):
        donating(lambda a, b: ops.sum(a, [0]), {"input_0": "output_0"})
    compiled, a, frozen = donating(ops.add, {"input_0": "output_0"}), randn(3, 3), randn(3, 3)
    frozen.flags.writeable = False
    for given, message in (
        (a, "overlaps 'input_1'"),
        (frozen, "read-only"),
        (randn(3, 3).T, "must be contiguous"),
    ):
        with pytest.raises(HidetValueError, match=message):
            compiled(given, a)
