"""The simplifier and the prover against plain Python arithmetic, on seeded random expressions."""

import itertools
import math
import operator
import random
from unittest import mock

import numpy as np
import pytest

from hidet_core.ir import (
    Const,
    Symbol,
    Var,
    const,
    ravel,
    reshape_indices,
    select,
    simplifier,
    substitute,
    unravel,
    variables,
)
from hidet_core.ir.expr import call, if_then_else, index_var
from hidet_core.ir.samples import has_counterexample
from hidet_core.ir.shapes import as_shape
from hidet_core.ir.simplifier import divisible, linear_in, nonnegative, polynomial, provable, simplify
from tests.properties.seeds import seeds

N, M = Symbol("n"), Symbol("m")
INDICES = (index_var("i", 4), index_var("j", N), index_var("k", N * M + 2), index_var("u", 1), index_var("w", 12))
FREE = Var("free")
LEAVES = (N, M, *INDICES, FREE)


def truncate(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


MEANINGS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    "div": truncate,
    "fmod": lambda a, b: a - b * truncate(a, b),
    "min": min,
    "max": max,
    "select": lambda test, a, b: a if test else b,
    "cond": lambda test, a, b: a if test else b,
}


def value(expr, point):
    """Raises ZeroDivisionError where the simplifier promises nothing."""
    if isinstance(expr, Const):
        return expr.value
    if expr in point:
        return point[expr]
    return MEANINGS[expr.op](*(value(arg, point) for arg in expr.args))


def random_point(rng):
    """Sizes of 0 and 1 are common. An index of an empty range has no value, so it is left out."""
    point = {size: rng.choice([0, 1, 1, 2, 3, 5, 8, 13]) for size in (N, M)} | {FREE: rng.randint(-9, 9)}
    for index in INDICES:
        if extent := value(index.extent, point):
            point[index] = rng.choice([0, extent - 1, rng.randrange(extent)])
    return point


def random_expr(rng, depth):
    if depth == 0 or rng.random() < 0.1:
        return rng.choice(LEAVES) if rng.random() < 0.75 else const(rng.randint(-6, 9))
    a = random_expr(rng, depth - 1)
    op = rng.choice(
        ["add"] * 3 + ["sub", "scale", "floordiv", "mod"] * 2 + ["mul", "div", "fmod", "min", "max", "rare"]
    )
    if op == "scale":
        return a * rng.choice([-4, -1, 2, 3, 4, 6, 12])
    if op in ("floordiv", "mod", "div", "fmod") and rng.random() < 0.8:
        return call(op, a, rng.choice([2, 2, 3, 4, 4, 6, 12, -1, -3, N, M, N * M, 2 * N, N + 1, N - 2]))
    b = random_expr(rng, rng.randrange(depth))
    if op != "rare":
        return call(op, a, b)
    test = call(rng.choice(["lt", "le", "eq", "ne"]), random_expr(rng, 1), random_expr(rng, 1))
    return rng.choice([-a, abs(a), select(test, a, b), if_then_else(test, a, b)])


def samples(seed, count=250):
    """Expressions, each with the points at which it is defined and its values there."""
    rng = random.Random(seed)
    points = [random_point(rng) for _ in range(40)]
    for _ in range(count):
        expr = random_expr(rng, rng.randint(1, 4))
        defined = []
        for point in points:
            try:
                defined += [(point, value(expr, point))] if variables(expr) <= point.keys() else []
            except ZeroDivisionError:
                continue
        if defined:
            yield rng, expr, defined


@seeds(6, 60)
def test_simplifying_keeps_the_value(seed):
    for _, expr, defined in samples(seed):
        simple = simplify(expr)
        for point, expected in defined:
            assert value(simple, point) == expected, (expr, simple, point)


@pytest.mark.parametrize("seed", range(6))
def test_simplifying_twice_changes_nothing(seed):
    for _, expr, _ in samples(seed):
        assert simplify(simplify(expr)) is simplify(expr), expr


@seeds(6, 30)
def test_nothing_false_is_proved(seed):
    """A bound that a sample has just broken is the hardest one to refuse."""
    proved = 0
    for _, expr, defined in samples(seed):
        low, high = min(v for _, v in defined), max(v for _, v in defined)
        for claim in (expr > low, expr < high, expr != low, expr == high + 1):
            assert not provable(claim), claim
        proved += provable(expr >= low) + provable(expr <= high)
    assert proved > 100


@seeds(2, 20)
def test_sampling_refutes_nothing_that_could_be_proved(seed):
    refuted = 0
    for _, expr, defined in samples(seed):
        low, high = min(v for _, v in defined), max(v for _, v in defined)
        for claim in map(polynomial, map(simplify, [expr - low, high - expr, expr, N * M - expr])):
            if has_counterexample(claim):
                refuted += 1
                with mock.patch.object(simplifier, "has_counterexample", lambda p: False):
                    assert not nonnegative(claim), claim.to_expr()
    assert refuted > 100


@seeds(3, 15)
def test_symbolic_bounds_hold_wherever_they_are_proved(seed):
    proved = 0
    for _, expr, defined in samples(seed):
        for bound in (N, M, N * M, N * M + 2, 4 * N, INDICES[2]):
            for op, a, b in ("lt", expr, bound), ("le", expr, bound), ("le", bound, expr):
                if provable(claim := call(op, a, b)):
                    proved += 1
                    assert all(value(claim, point) for point, _ in defined), claim
    assert proved > 100


@pytest.mark.parametrize("seed", range(3))
def test_linear_forms_and_divisibility(seed):
    linear = multiples = 0
    for rng, expr, defined in samples(seed):
        for index in variables(expr):
            if (form := linear_in(expr, index)) is not None:
                linear += 1
                base, stride = form
                assert index not in variables(base) | variables(stride)
                assert all(value(base, p) + value(stride, p) * p[index] == v for p, v in defined), (expr, form)
        if divisible(expr, divisor := rng.choice([2, 3, 4])):
            multiples += 1
            assert all(v % divisor == 0 for _, v in defined), (expr, divisor)
    assert linear > 50
    assert multiples > 10


def random_shape(rng, factors):
    """The factors, shuffled and grouped into axes; some of which are 1."""
    shape = [1] * rng.randint(1, 4)
    for factor in rng.sample(factors, len(factors)) if rng.random() < 0.5 else factors:
        shape[rng.randrange(len(shape))] *= factor
    return as_shape(shape)


@pytest.mark.parametrize("seed", range(4))
def test_reshaped_indices_agree_with_numpy(seed):
    rng = random.Random(seed)
    for _ in range(40):
        factors = [rng.choice([2, 2, 3, N, M, N + 1]) for _ in range(rng.randint(0, 4))]
        old, new = random_shape(rng, factors), random_shape(rng, factors)
        indices = [index_var("i", size) for size in old]
        moved = reshape_indices(indices, old, new)
        offset = ravel(indices, old)
        assert ravel(moved, new) is offset, (old, new)
        assert ravel(unravel(offset, new), new) is offset, (old, new)
        for n, m in (1, 1), (1, 3), (2, 1), (3, 2):
            sizes = {N: n, M: m}
            before, after = ([value(size + const(0), sizes) for size in shape] for shape in (old, new))
            for position, element in enumerate(itertools.product(*map(range, before))):
                point = sizes | dict(zip(indices, element, strict=True))
                assert value(offset, point) == position
                assert tuple(value(i, point) for i in moved) == np.unravel_index(position, after), (old, new)
            assert math.prod(before) == math.prod(after)


@pytest.mark.parametrize("seed", range(2))
def test_substituting_every_leaf_folds_to_the_value(seed):
    for _, expr, defined in samples(seed, 150):
        for point, expected in defined[:3]:
            assert substitute(expr, point) is const(expected), (expr, point)
