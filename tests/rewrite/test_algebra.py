"""Identities of arithmetic and of movement. Each keeps every bit of the result."""

import itertools

import numpy as np
import pytest

import hidet_ops as ops
from hidet_core import asarray, optimize, recording
from hidet_core.ir import Symbol
from hidet_core.ir.dtypes import ALL
from hidet_ops.transform import CastOp
from tests.support.graphs import assert_same_results, names, trace

AWKWARD = [[np.nan, np.inf, -np.inf], [3e38, 1e-45, 0.0], [2049.0, -257.0, 0.1]]


def check(program, expected, dtype="float32", values=AWKWARD):
    with recording():
        graph = trace(program, ["n", 3], dtype=dtype)
    optimized = optimize(graph)
    assert names(optimized) == expected.split()
    assert_same_results(graph, optimized, values)


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (lambda x: -0.0 + (x + -0.0) - 0, ""),
        (lambda x: (x + 0) - -0.0, "Add Subtract"),
        (lambda x: 1 * (x * 1) / 1, ""),
        (lambda x: x * asarray([1, 1, 1]), ""),
        (lambda x: x - ops.full(x.shape, 0.0), ""),
        (lambda x: x * (asarray(3.0) - 2), ""),
        (lambda x: x**1, ""),
        (lambda x: ops.negative(-x), ""),
        (lambda x: abs(abs(x)), "Abs"),
        (lambda x: -x + ops.sin(x), "Sin Subtract"),
        (lambda x: ops.sin(x) - -x, "Sin Add"),
        (lambda x: -x * -ops.sin(x), "Sin Multiply"),
        (lambda x: x / 8, "Multiply"),
        (lambda x: x / -0.25, "Multiply"),
    ],
)
def test_arithmetic(program, expected):
    check(program, expected)


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (lambda x: x * 0, "Multiply"),
        (lambda x: x - x, "Subtract"),
        (lambda x: x / x, "Divide"),
        (lambda x: 0 - x, "Subtract"),
        (lambda x: 1 / x, "Divide"),
        (lambda x: 1**x, "Pow"),
        (lambda x: x / 3, "Divide"),
        (lambda x: x / 0, "Divide"),
        (lambda x: x / np.inf, "Divide"),
        (lambda x: x / 2.0**-140, "Divide"),
        (lambda x: x * asarray([1.0, 1.0, 2.0]), "Multiply"),
        (lambda x: x + asarray([[[0.0]]]), "Add"),
        (lambda x: x[:, :1] * asarray([1.0, 1.0]), "StridedSlice Multiply"),
        (lambda x: x + asarray(0, dtype="float64"), "Add"),
        (lambda x: x.astype("float16").astype("float32"), "Cast Cast"),
        (lambda x: ops.barrier(x), "Barrier"),
    ],
)
def test_lookalikes(program, expected):
    check(program, expected)


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (lambda x: (x + 0) * 1 / 1, ""),
        (lambda x: x / 4, "Divide"),
        (lambda x: x * 1.0, "Multiply"),
        (lambda x: x / 4.0, "Cast Multiply"),
        (lambda x: x.astype("int32") + -x, "Cast Negative Add"),
    ],
)
def test_integers(program, expected):
    check(program, expected, "int8", [[-128, -7, 127]])


@pytest.mark.parametrize("first", ALL, ids=str)
def test_two_casts_give_what_they_gave(first):
    """Every pair of casts, on values that round, overflow or wrap in one type or another."""
    if first.is_float():
        values = np.array([0, -0.5, 1.001, 257.3, -2049, 60000, 1 + 2**-11 + 2**-30])
    else:
        values = np.array(
            [0, 1, -1, 127, -128, 257, 2049, 2**24 + 1, 2**31 - 1, -(2**31), 2**53 + 1, 2**62 + 2**38 + 1]
        )
    pairs = [(middle, last) for middle, last in itertools.product(ALL, ALL) if first is not middle is not last]
    merged = 0
    for middle, last in pairs:
        graph = trace(lambda x, middle=middle, last=last: x.astype(middle).astype(last), values.shape, dtype=first)
        if len((optimized := optimize(graph)).nodes) < 2:
            merged += 1
            assert_same_results(graph, optimized, values)
    assert (merged > 0) == (first.nbytes < 8)


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (lambda x: CastOp(x, "float32").outputs[0], ""),
        (lambda x: x.reshape([-1, 3]), ""),
        (lambda x: x.transpose([0, 1]), ""),
        (lambda x: x.expand(-1, 3), ""),
        (lambda x: x[0:, :99], ""),
        (lambda x: ops.pad(x, [0, 0, 0, 0]), ""),
        (lambda x: ops.pad(x, [0, 0], "reflect"), ""),
        (lambda x: ops.concat([x], 1), ""),
        (lambda x: ops.tile(x, [1, 1]), ""),
        (lambda x: x.unsqueeze(0).reshape([-1]).reshape([Symbol("n"), 3]), ""),
        (lambda x: x.unsqueeze(0).reshape([-1]), "Reshape"),
        (lambda x: x.transpose().transpose(), ""),
        (lambda x: x.unsqueeze(0).expand(2, -1, -1).transpose(0, 1).transpose(1, 2), "Reshape Broadcast Transpose"),
        (lambda x: x.expand(2, -1, -1).expand(4, -1, -1, -1), "Broadcast"),
        (lambda x: x.astype("float64").astype("float32"), ""),
        (lambda x: x[:, ::-1], "StridedSlice"),
        (lambda x: x[:99], "StridedSlice"),
        (lambda x: ops.pad(x, [1, -1]), "Pad"),
        (lambda x: x.reshape([3, -1]), "Reshape"),
        (lambda x: (x.transpose() @ x).transpose(), "Transpose Matmul Transpose"),
    ],
)
def test_movement(program, expected):
    check(program, expected)


def test_a_reshape_that_is_gone_still_checks_its_sizes():
    optimized = optimize(trace(lambda x: x.reshape([-1, 4]).reshape([Symbol("n")]), ["n"]))
    assert optimized.nodes == []
    with pytest.raises(ValueError, match="as many elements"):
        optimized(asarray([1.0, 2.0]))
