"""Generated CUDA C against the table of semantics."""

import numpy as np
import pytest

from hidet_core import compute, symbol
from hidet_core.ir import Symbol, Var, as_expr, dtypes, primitives, simplify
from hidet_cuda import sizes
from hidet_cuda.codegen.ranges import is_narrow
from tests.cpu import test_primitives as table
from tests.support.kernels import defined
from tests.support.marks import sampled
from tests.support.operators import built

TYPES = sampled(dtypes.ALL, dtypes.float16, dtypes.int64)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_primitives(dtype):
    table.check_primitives(dtype)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_casts_and_constants(dtype):
    table.test_casts_and_constants(dtype)


def test_an_index_is_narrow_only_if_every_value_fits():
    i, j = (Var(name, extent=as_expr(1 << 16)) for name in "ij")
    n = Symbol("n")
    assert all(map(is_narrow, [i, i * 32767 + j // 2, (i * j) // 4, primitives.min(n, 64), i ^ j, i - j]))
    assert not any(map(is_narrow, [n, i * 32768 + j, i * j, i * n, Var("k", extent=n), Var("data"), i - n]))


def test_indices_that_pass_32_bits_are_computed_in_64():
    formulas = [lambda i: i * (1 << 30), lambda i: (i * 1_000_003 * 7919) // 11 % 13, lambda i: -i * (1 << 29) // 7]
    run = built(lambda x: defined(lambda _: [compute("y", [300], f) for f in formulas], x), symbol([1]))
    for found, formula in zip(run(np.zeros(1, np.float32)), formulas, strict=True):
        np.testing.assert_array_equal(found, formula(np.arange(300)))


def test_the_sizes_of_a_launch_are_what_the_core_makes_them():
    n = Symbol("n")
    expr = simplify(primitives.min((n + 127) // 128, 5) * 3 + (n * 0.75 > 100.0) + (n << 1))
    encoded = sizes.encode(expr, lambda size: 0)
    assert [sizes.evaluate(encoded, [value]) for value in (0, 129, 1000)] == [0, 6 + 258, 15 + 1 + 2000]
