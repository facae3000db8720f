"""What the simplifier must find, and what it must leave alone."""

import pytest

from hidet_core import HidetTypeError, HidetValueError, tensor_input
from hidet_core.ir import (
    Symbol,
    Var,
    as_dim,
    as_shape,
    broadcast_indices,
    ceil_div,
    const,
    float32,
    int32,
    primitives,
    reshape_indices,
    volume,
)
from hidet_core.ir.expr import index_var
from hidet_core.ir.simplifier import divisible, linear_in, provable, simplify

n, m = Symbol("n"), Symbol("m")
i, j, k = index_var("i", n), index_var("j", m), index_var("k", 8)
x = Var("x")

SIMPLIFICATIONS = [
    (n + m - n, "m"),
    ((n + 1) * (n - 1), "n * n - 1"),
    (x // 4 * 4 + x % 4, "x"),
    (x // m * m + x % m, "x"),
    ((i * 8 + k) // 8, "i"),
    ((i * 8 + k) % 8, "k"),
    ((i * m + j) // m, "i"),
    ((i * m + j) % m, "j"),
    ((i * 8 + k) // 16, "i // 2"),
    (x // 2 // 3, "x // 6"),
    (n * m * 384 // (m * 12), "n * 32"),
    ((n * m + m) // (n + 1), "m"),
    (i / 2, "i // 2"),
    (x / 2, "x / 2"),
    (primitives.min(i, n), "i"),
    (primitives.max(n, 0), "n"),
    (primitives.min(primitives.min(n, 5), 7), "min(n, 5)"),
    (abs(n), "n"),
    (index_var("only", 1) + n, "n"),
]


@pytest.mark.parametrize(("expr", "expected"), SIMPLIFICATIONS, ids=[str(case[0]) for case in SIMPLIFICATIONS])
def test_normal_forms(expr, expected):
    assert str(simplify(expr)) == expected


def test_equal_sizes_are_one_object():
    assert as_dim((n + 2) * m) is as_dim(m * 2 + n * m)
    assert as_dim(primitives.min(n, m)) is as_dim(primitives.min(m, n))
    assert as_shape([n - n + 3, "n"]) == (3, n)
    assert type(volume([n, 0])) is int
    assert (ceil_div(7, 2), ceil_div(n * 4, 4)) == (4, n)


def test_floats_and_data_are_not_rearranged():
    f, data = Var("f", float32), tensor_input("data", "int64", [4])
    for expr in (f - f, f * 0, f + 1 - 1, f == f, data[0] * 4 // 4, Var("narrow", int32) * 4 // 4):
        assert simplify(expr) is expr
    assert simplify(data[k // 8] * 4) is data[0] * 4


@pytest.mark.parametrize(
    "claim", [i < n, i * m + j < n * m, x % 4 < 4, x % m >= 0, n // 2 <= n, (n + 7) // 8 * 8 >= n, k != 8], ids=str
)
def test_true_claims_are_proved(claim):
    assert provable(claim)


@pytest.mark.parametrize("claim", [n > 0, n - 1 >= 0, i < m, x >= 0, n * m >= n, n * n > n, n == m, k < 7], ids=str)
def test_claims_that_fail_somewhere_are_not(claim):
    assert not provable(claim)


def test_linear_in():
    assert linear_in((i * m + j) * 2 + 1, i) == (j * 2 + 1, m * 2)
    assert linear_in(n, i) == (n, const(0))
    assert linear_in(i * i, i) is None
    assert linear_in(i // 2, i) is None


def test_divisible():
    assert divisible(n * 8 + 16, 8)
    assert divisible(primitives.min(n * 8, 32), 8)
    assert not divisible(primitives.min(n * 8, 30), 8)
    assert not divisible(n * 8 + 4, 8)


def test_reshaping_divides_only_the_axes_that_change():
    assert str(reshape_indices([i, j, k], [n, m, 8], [n, m, 2, 4])) == "(i, j, k // 4, k - k // 4 * 4)"


def test_broadcast_indices():
    assert broadcast_indices([i, j, k], [1, 8]) == (0, k)
    assert broadcast_indices([i, j, k], []) == ()


@pytest.mark.parametrize(
    ("shape", "error"),
    [([2, -1], HidetValueError), ([2.0], HidetTypeError), (3, HidetTypeError), ("n", HidetTypeError)],
)
def test_bad_shapes(shape, error):
    with pytest.raises(error):
        as_shape(shape)
