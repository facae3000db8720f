"""Dtypes, the building and folding of expressions, and their text."""

import copy
import math

import ml_dtypes
import numpy as np
import pytest

from hidet_core import HidetTypeError, HidetValueError, data_type, reduce, tensor_input
from hidet_core.ir import (
    Symbol,
    Var,
    bfloat16,
    boolean,
    cast,
    const,
    float16,
    float32,
    float64,
    if_then_else,
    int8,
    int16,
    int32,
    int64,
    logical_and,
    logical_or,
    primitives,
    promote,
    substitute,
    uint8,
    uint64,
    walk,
)
from hidet_core.ir.dtypes import ALL
from hidet_core.ir.expr import call

a, b, c = (Var(name) for name in "abc")
f = Var("f", float32)


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_every_spelling_of_a_dtype_is_one_object(dtype):
    for spelling in (dtype.name, dtype.short_name, dtype.numpy, dtype.numpy.type, copy.deepcopy(dtype)):
        assert data_type(spelling) is dtype
    assert dtype.nbytes == dtype.numpy.itemsize
    assert dtype.vector(4) is dtype.vector(8).vector(4)
    assert dtype.vector(4).scalar is dtype


def test_unknown_dtypes():
    with pytest.raises(HidetTypeError, match=r"'flaot32'; expected one of: .*float32"):
        data_type("flaot32")
    for unsupported in (np.complex64, str, None, 4):
        with pytest.raises(HidetTypeError, match="not supported"):
            data_type(unsupported)


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        (boolean, int8, int8),
        (int8, uint8, int16),
        (int32, int64, int64),
        (int64, float16, float16),
        (float16, bfloat16, float32),
        (bfloat16, float64, float64),
        (float32.vector(8), int32, float32.vector(8)),
    ],
    ids=str,
)
def test_promotion(left, right, expected):
    assert promote(left, right) is promote(right, left) is expected


def test_promotion_does_not_turn_integers_into_floats():
    with pytest.raises(HidetTypeError, match="no integer type holds both"):
        promote(int64, uint64)


@pytest.mark.parametrize(
    ("dtype", "number", "expected"),
    [(int8, 1, int8), (int8, 0.5, float32), (float16, 0.5, float16), (boolean, 2, int64), (float64, 2, float64)],
)
def test_python_numbers_do_not_widen(dtype, number, expected):
    assert (Var("x", dtype) + number).dtype is expected


def test_a_number_keeps_its_precision_beside_a_wider_type():
    assert (Var("x", float64) * 0.1).args[1].value == 0.1
    assert (f * 0.1).args[1].value == float(np.float32(0.1))
    assert const(1.01, bfloat16).value == float(ml_dtypes.bfloat16(1.01))


def test_equal_expressions_are_one_object():
    assert a + b * 2 is a + b * 2
    assert Symbol("n") is Symbol("n")
    assert const(math.nan) is const(math.nan)
    assert len({const(0.0), const(-0.0), const(0), const(False), const(0, int32), Var("a"), a}) == 7


def test_python_can_branch_on_identity_alone():
    assert a + 1 == a + 1
    assert Symbol("m") != Symbol("n") + 1
    for undecided in a < b, a != b, a == 0, tensor_input("x", "int64", [1])[0] == 0:
        with pytest.raises(HidetTypeError, match="cannot branch"):
            bool(undecided)


@pytest.mark.parametrize(
    ("op", "operands", "expected"),
    [
        ("div", (-7, 2), -3),
        ("floordiv", (-7, 2), -4),
        ("fmod", (-7, 2), -1),
        ("mod", (-7, 2), 1),
        ("mod", (7, -2), -1),
        ("div", (7, 0), 0),
        ("floordiv", (7, 0), 0),
        ("mod", (7, 0), 7),
        ("pow", (2, -1), 0),
        ("pow", (-1, -3), -1),
        ("shl", (1, 64), 0),
        ("shr", (-8, 70), -1),
        ("add", (const(127, int8), 1), const(-128, int8)),
        ("div", (const(-128, int8), -1), const(-128, int8)),
        ("add", (True, True), True),
        ("div", (1.0, -0.0), -math.inf),
        ("max", (1.0, math.nan), math.nan),
        ("min", (math.nan, 1.0), math.nan),
        ("round", (2.5,), 2.0),
        ("sqrt", (4,), 2.0),
        ("add", (const(2048.0, float16), 1), const(2048.0, float16)),
    ],
    ids=str,
)
def test_constants_fold(op, operands, expected):
    assert call(op, *operands) is (const(expected) if isinstance(expected, int | float) else expected)


def test_casts_of_constants():
    assert cast(const(-1.9), int32) is const(-1, int32)
    assert cast(const(-2.0, bfloat16), uint64) is const(2**64 - 2, uint64)
    assert cast(const(2.0**63), uint64) is const(2**63, uint64)
    assert cast(const(257), uint8) is const(1, uint8)
    assert cast(const(70000.0), float16) is const(math.inf, float16)
    assert cast(const(math.nan), boolean) is const(True)


def test_neutral_elements_vanish_on_integers_but_not_floats():
    assert (a + 0) * 1 // 1 is a
    assert str(0 - a) == "0 - a"
    assert str(f + 0) == "f + 0.0"
    assert logical_and(True, a < b) is logical_or(a < b, False) is (a < b)
    assert logical_and(a < b, False) is const(False)
    assert if_then_else(True, a, b) is if_then_else(a < b, a, a) is a


def test_bad_operands():
    with pytest.raises(HidetValueError, match="300 does not fit in int8"):
        Var("x", int8) + 300
    with pytest.raises(HidetTypeError, match="bitwise"):
        f & 1
    with pytest.raises(HidetTypeError, match="not str"):
        const("1")


def test_deep_and_widely_shared_expressions_are_walked_once():
    expr = a
    for _ in range(3000):
        expr = primitives.max(expr, expr + b)
    assert len(list(walk(expr))) == 6002
    assert substitute(expr, {a: 0, b: 2}) is const(6000)


table = tensor_input("t", "float32", [4, 4])
TEXTS = [
    (a - (b - c), "a - (b - c)"),
    (a - b - c, "a - b - c"),
    ((a + b) * c, "(a + b) * c"),
    (a // (b * c), "a // (b * c)"),
    (a > b, "b < a"),
    (call("eq", a < b, b < c), "(a < b) == (b < c)"),
    (logical_and(logical_or(a < b, b < c), a != c), "(a < b or b < c) and a != c"),
    (if_then_else(a < b, a, b) + 1, "(a if a < b else b) + 1"),
    (primitives.exp(a) * 0.5, "exp(float32(a)) * 0.5"),
    (const(1.5, float16), "f16(1.5)"),
    (const(-math.inf), "-inf"),
    (reduce([4], lambda k: table[a, k], "sum"), "sum(t[a, k0] for k0 in range(4))"),
]


@pytest.mark.parametrize(("expr", "text"), TEXTS, ids=[text for _, text in TEXTS])
def test_text(expr, text):
    assert str(expr) == text
