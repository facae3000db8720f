import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import hidet_ops as ops
from hidet_core import HidetTypeError, HidetValueError, asarray, symbol
from hidet_core.ir import bfloat16
from tests.support.operators import built, check_operator, family, on_torch, randn

SPECIAL = np.array([0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.5, 7.0, -30.0, np.inf, -np.inf, np.nan], np.float32)


def like_numpy(names):
    return {name: (getattr(ops, name), getattr(np, name)) for name in names.split()}


def test_unary_functions_on_ordinary_and_special_values():
    cases = like_numpy(
        "negative abs square sqrt reciprocal exp expm1 log log2 log10 log1p floor ceil round trunc sign isnan isinf "
        "isfinite sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh logical_not"
    )
    cases |= {"rsqrt": (ops.rsqrt, lambda x: 1 / np.sqrt(x)), "erf": (ops.erf, on_torch(torch.erf))}
    check_operator(*family(cases), np.concatenate([SPECIAL, randn(23)]))


def test_binary_functions_on_every_pair_of_special_values():
    cases = like_numpy(
        "add subtract multiply divide floor_divide mod fmod pow maximum minimum atan2 equal not_equal less "
        "less_equal greater greater_equal logical_and logical_or logical_xor"
    )
    check_operator(*family(cases), SPECIAL[:, None].copy(), SPECIAL)


def test_integer_arithmetic():
    cases = like_numpy("add multiply floor_divide mod fmod maximum bitwise_and bitwise_or bitwise_xor") | {
        "divide": (ops.divide, lambda x, y: np.trunc(x / y).astype(np.int32)),
        "pow": (lambda x, y: x ** abs(y), lambda x, y: x ** abs(y)),
        "shifts": (lambda x, y: [x << abs(y), x >> abs(y)],) * 2,
        "named": (
            lambda x, y: [ops.bitwise_left_shift(x, abs(y)), ops.bitwise_right_shift(x, abs(y)), ops.bitwise_invert(x)],
            lambda x, y: [x << abs(y), x >> abs(y), ~x],
        ),
        "unary": (lambda x, y: [~x, -x, abs(x)],) * 2,
        "whole": (lambda x, y: [ops.floor(x), ops.round(x), ops.sign(x)], lambda x, y: [x, x, np.sign(x)]),
    }
    x = np.array([[-7], [-6], [0], [5], [2**24 + 1]], np.int32)
    check_operator(*family(cases), x, np.array([-3, -1, 1, 2, 5], np.int32))


@pytest.mark.parametrize("divide", [ops.divide, ops.floor_divide, ops.mod, ops.fmod])
def test_integer_division_by_zero_raises(divide):
    x, y = np.array([4, 5]), np.array([2, 0])
    with pytest.raises(HidetValueError, match="divided by zero"):
        divide(asarray(x), asarray(y))
    with pytest.raises(HidetValueError, match="divided by zero"):
        built(divide, symbol([2], "int64"), symbol([2], "int64"))(x, y)


def test_activations_keep_nan_and_survive_large_inputs():
    cases = {
        name: (getattr(ops, name), getattr(F, name))
        for name in ["relu", "relu6", "sigmoid", "hardsigmoid", "silu", "hardswish", "gelu"]
    }
    cases |= {
        "gelu_tanh": (lambda x: ops.gelu(x, approximate=True), lambda x: F.gelu(x, approximate="tanh")),
        "leaky_relu": (lambda x: ops.leaky_relu(x, 0.1), lambda x: F.leaky_relu(x, 0.1)),
        "prelu": (lambda x: ops.prelu(x, x), lambda x: torch.where(x < 0, x * x, x)),
        "clamp": (lambda x: ops.clamp(x, -1, 0.5), lambda x: x.clamp(-1, 0.5)),
        "crossed": (lambda x: ops.clamp(x, 1, -1), lambda x: x.clamp(1, -1)),
        "clip": (lambda x: ops.clip(x, None, 2), lambda x: x.clamp(max=2)),
    }
    fn, reference = family(cases)
    x = np.concatenate([np.array([np.nan, 0, 100, -100, 1e10, -1e10], np.float32), 3 * randn(31)])
    check_operator(fn, on_torch(reference), x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_narrow_activation_is_rounded_only_once(dtype):
    def fn(x):
        return [ops.sigmoid(x), ops.silu(x), ops.gelu(x), ops.hardswish(x), ops.rsqrt(x * x + 1)]

    x = asarray(4 * randn(200), dtype=dtype)
    for narrow, wide in zip(fn(x)[:4], fn(x.astype("float32")), strict=False):
        assert narrow.tolist() == wide.astype(dtype).tolist()
    check_operator(fn, lambda x: [y.numpy().astype(x.dtype) for y in fn(asarray(x, dtype="float32"))], x.numpy())


def test_broadcasting_with_numbers_and_sizes_as_operands():
    def fn(x, y):
        n = x.shape[0]
        return [
            x + y,
            2 - x,
            x * n,
            1 / (y * y + n),
            ops.where(x > y, x, 0.5),
            ops.where(x > 0, n, -1),
            ops.clamp(x, y, n),
        ]

    def reference(x, y):
        n = x.shape[0]
        return [x + y, 2 - x, x * n, 1 / (y * y + n), np.where(x > y, x, 0.5), np.where(x > 0, n, -1), np.clip(x, y, n)]

    more = [(randn(n, 1, m), randn(2, m)) for n, m in [(0, 3), (1, 1), (2, 0)]]
    check_operator(fn, reference, randn(3, 1, 19), randn(2, 19), shapes=[("n", 1, "m"), (2, "m")], more=more)


@pytest.mark.parametrize(
    ("dtype", "other", "expected"),
    [
        ("float16", 2.5, "float16"),
        ("int8", 2, "int8"),
        ("int8", 2.5, "float32"),
        ("bool", 2, "int64"),
        ("float64", np.float32(2), "float64"),
        ("int64", symbol([], "float16"), "float16"),
        ("uint8", symbol([], "int8"), "int16"),
        ("float16", symbol([], bfloat16), "float32"),
        ("int32", symbol(["n"]).shape[0], "int32"),
    ],
)
def test_types_promote_as_in_torch(dtype, other, expected):
    assert (symbol([2], dtype) * other).dtype.name == expected


def test_a_number_beside_float64_keeps_all_its_digits():
    assert (asarray(np.ones(1)) * math.pi).item() == math.pi


def test_symbolic_sizes_that_must_be_equal_are_checked_on_entry():
    run = built(ops.add, symbol(["n"]), symbol(["m"]))
    with pytest.raises(HidetValueError, match="must broadcast"):
        run(randn(2), randn(3))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: x + symbol([4]), HidetValueError, r"\[2, 3\] and \[4\] must broadcast"),
        (lambda x: x + np.ones(3), HidetTypeError, "not ndarray; hidet.asarray"),
        (lambda x: ops.exp([1.0]), HidetTypeError, "must be a Tensor"),
        (lambda x: x & x, HidetTypeError, "need integers or booleans"),
        (lambda x: ops.where(x, x, x), HidetTypeError, "must be boolean"),
        (lambda x: x.astype("uint8") + 300, HidetValueError, "300 does not fit in uint8"),
        (lambda x: x + symbol([3], device="other"), HidetValueError, "on both cpu and other"),
    ],
)
def test_errors(make, error, message):
    with pytest.raises(error, match=message):
        make(symbol([2, 3]))
