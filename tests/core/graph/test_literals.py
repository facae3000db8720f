"""Which values are known while compiling."""

import pytest

import hidet_ops as ops
from hidet_core import asarray, known_values, recording, symbol
from hidet_core.graph.parameters import opaque_constant
from hidet_core.ir import Symbol, const
from tests.support.graphs import weight

n, m = Symbol("n"), Symbol("m")


@pytest.fixture(autouse=True)
def only_recording():
    with recording():
        yield


def test_small_tensors_are_literals_and_large_ones_weights():
    assert known_values(asarray([[0.5], [-0.0]])) == (const(0.5), const(-0.0))
    assert len(known_values(weight(8))) == 8
    assert len(known_values(asarray(list(range(256))))) == 256
    for unknown in (weight(9), asarray(list(range(257))), symbol([1]), opaque_constant(asarray(1))):
        assert known_values(unknown) is None


def test_arithmetic_on_literals_is_known_but_not_on_weights_or_inputs():
    assert known_values(ops.sqrt(asarray([4.0, 9.0])).sum(0)) == (const(5.0),)
    assert known_values(weight(9).sum(0)) is None
    assert known_values(asarray([1.0]) + symbol([1])) is None


def test_shape_arithmetic_folds_to_expressions():
    shape = ops.from_values([n, m, 6], [3], "int64")
    rows = ops.take(shape, asarray(0)) * ops.take(shape, asarray(-2))
    joined = ops.concat([rows.unsqueeze(0), shape[2:] // 2, ops.prod(shape, 0, keep_dim=True)], 0)
    assert str(known_values(joined)) == "(m * n, 3, m * n * 6)"
    assert str(known_values(ops.where(ops.equal(shape, -1), 1, shape))) == "(n, m, 6)"


def test_what_would_fail_is_left_for_the_run():
    assert known_values(ops.take(asarray([1, 2]), asarray(2))) is None
    assert known_values(ops.take(ops.from_values([n, m], [2], "int64"), asarray(2))) is None


def test_a_long_chain_needs_no_recursion():
    x = asarray(0)
    for _ in range(1500):
        x = x + 1
    assert known_values(x) == (const(1500),)


def test_sizes_can_be_divided_by_sizes():
    total, rows = (ops.from_values([size], [1], "int64") for size in (n * m * 6, n * 2))
    assert known_values(total / rows) == (m * 3,)
    assert known_values(total / 0) is None
