import numpy as np
import pytest

import hidet_ops as ops
from hidet_core import HidetIndexError, HidetTypeError, HidetValueError, asarray, symbol
from tests.support.operators import built, check_operator, family, randn


def case(name, dims, keep):
    return lambda x: getattr(ops, name)(x, dims, keep), lambda x: getattr(np, name)(x, dims, keepdims=keep)


def test_reductions_over_any_axes():
    cases = {
        (name, dims, keep): case(name, dims, keep)
        for name in ("sum", "var")
        for dims, keep in [((2, 0), False), (1, True), (None, False), ((), False)]
    }
    cases |= {name: case(name, -1, False) for name in ("mean", "prod", "max", "min", "std", "argmax")}
    cases["argmin"] = case("argmin", 0, True)
    cases["sample"] = lambda x: ops.var(x, 1, correction=1), lambda x: x.var(1, ddof=1)
    check_operator(*family(cases), randn(2, 3, 19), shapes=[("n", 3, "m")], more=[[randn(1, 3, 1)]])


def test_nan_is_the_extreme_and_the_first_of_a_tie_wins():
    x = np.array([[1, np.nan, 3, np.nan], [2, 5, 5, 2], [-np.inf] * 4], np.float32)
    check_operator(*family({name: case(name, 1, False) for name in ("max", "min", "argmax", "argmin")}), x)


def test_an_empty_reduction_gives_the_identity():
    def fn(x):
        return [ops.sum(x, 1), ops.prod(x, 1), ops.max(x, 1), ops.mean(x, 1), ops.all(x, axis=1), ops.any(x, axis=1)]

    values = [*np.array([0, 1, -np.inf, np.nan], np.float32), True, False]
    check_operator(fn, lambda x: [np.full(2, value) for value in values], randn(2, 0), shapes=[(2, "n")])


def test_integers_and_booleans():
    cases = {
        "count": (lambda x: ops.sum(x > 0, 1), lambda x: (x > 0).sum(1)),
        "mean": (lambda x: ops.mean(x, 1), lambda x: x.mean(1).astype(np.int8)),
        "all": (lambda x: ops.all(x, axis=1, keepdims=True), lambda x: x.all(1, keepdims=True)),
        "any": (lambda x: ops.any(x < -100), lambda x: (x < -100).any()),
        "max": case("max", 1, False),
    }
    check_operator(*family(cases), np.array([[100, 120, 111], [-5, 0, -3]], np.int8))


def test_the_variance_of_values_with_a_large_mean():
    x = np.array([[4096, 4097, 4098, 4099]], np.float32)
    check_operator(lambda x: ops.var(x, 1), lambda x: np.array([1.25], np.float32), x)


def test_float16_accumulates_in_float32():
    def fn(x):
        return [ops.sum(x, 0), ops.mean(x * 100, 0), ops.cumsum(x, 0)[-1]]

    check_operator(fn, lambda x: list(np.array([3000, 100, 3000], np.float16)), np.ones(3000, np.float16))


def test_cumsum():
    def backwards(x):
        return x[:, ::-1].cumsum(1)[:, ::-1]

    check_operator(
        lambda x: [
            ops.cumsum(x, 0),
            ops.cumsum(x, -1, exclusive=True),
            ops.cumsum(x, 1, reverse=True),
            ops.cumsum(x, 1, True, True),
        ],
        lambda x: [x.cumsum(0), x.cumsum(1) - x, backwards(x), backwards(x) - x],
        randn(3, 5),
        shapes=[("n", "m")],
        more=[[randn(1, 0)]],
    )


def test_dims_are_sorted_and_not_negative():
    assert ops.sum(symbol([2, 3, 4]), [-1, 0]).op.attrs == {"dims": (0, 2), "keep_dim": False}


@pytest.mark.parametrize(("axis", "kind"), [(-3, HidetValueError), (0.5, HidetTypeError)])
def test_a_bad_axis_is_an_index_error_too(axis, kind):
    with pytest.raises(kind) as caught:
        ops.sum(symbol([2, 3]), axis)
    assert isinstance(caught.value, HidetIndexError)


def test_errors():
    with pytest.raises(HidetValueError, match="axis 2 is out of range for a tensor of rank 2"):
        ops.sum(symbol([2, 3]), 2)
    with pytest.raises(HidetValueError, match="must be distinct"):
        ops.sum(symbol([2, 3]), [1, -1])
    with pytest.raises(HidetValueError, match="argmax needs an element"):
        ops.argmax(asarray(randn(0)), 0)
    with pytest.raises(HidetValueError, match="argmax needs an element"):
        built(lambda x: ops.argmax(x, 0), symbol(["n"]))(randn(0))
