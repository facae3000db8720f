import inspect

import numpy as np
import pytest

import hidet
from hidet.lang import attrs, cast, script, vload, vstore
from hidet.lang.types import boolean, f16, f32, f64, i8, i32, i64


def sum_from_an_integer(x: f32[4]):
    total = 0
    for i in range(4):
        total += x[i]  # here


def sum_of_doubles(x: f64[4]):
    total = 0.0
    total += x[0]  # here


def wider_integer(x: i8[4]):
    best = x[0]
    for i in range(4):
        best = i  # here  # noqa: F841


def count_in_a_flag(x: i32[4]):
    found = False
    found += x[0]  # here


def fraction(x: f32[4]):
    step = 1
    step = 0.5  # here  # noqa: F841


def declared_integer(x: f32[4]):
    total: i32 = 0
    total += x[0]  # here


def integer_element(x: f32[4], y: i32[4]):
    y[0] += x[0]  # here


def constant_element(y: i32[4]):
    y[0] = 2.5  # here


def boolean_element(x: i32[4], y: boolean[4]):
    y[0] = x[0]  # here


def integer_vector(x: f32[4], y: i32[4]):
    vstore(~y[0], vload(~x[0], 4))  # here


@script
def takes_an_integer(n: i32):
    attrs.func_kind = "cpu_internal"


def integer_argument(x: f32[4]):
    takes_an_integer(x[0])  # here


@pytest.mark.parametrize(
    "kernel",
    [
        *(sum_from_an_integer, sum_of_doubles, wider_integer, count_in_a_flag, fraction, declared_integer),
        *(integer_element, constant_element, boolean_element, integer_vector, integer_argument),
    ],
)
def test_a_narrowing_that_nobody_asked_for_is_refused_at_its_line(kernel):
    lines, first = inspect.getsourcelines(kernel)
    [line] = [first + i for i, text in enumerate(lines) if "# here" in text]
    with pytest.raises(hidet.HidetValueError, match=rf"test_conversions.py:{line}: .* cast"):
        script(kernel)


def test_values_widen_and_declared_types_round():
    with hidet.script_module() as module:

        @script
        def launch(x: f16[4], halves: f16[1], whole: i32[4], exact: f64[1]):
            total, count = 0.0, 0
            wide: f64 = 0
            last: i32 = 0
            for i in range(4):
                total += x[i]
                count += x[i] > 1
                wide += total
                last = i
            truncated: i64 = total
            halves[0], exact[0] = total / 3, wide
            whole[0], whole[1], whole[2], whole[3] = count, last, truncated + cast(x[1], i32), 2.0

    halves, whole, exact = np.zeros(1, "float16"), np.zeros(4, "int32"), np.zeros(1)
    module.build()(np.float16([0.5, 1.5, 2.25, 1]), halves, whole, exact)
    assert (halves[0], whole.tolist(), exact[0]) == (1.75, [2, 3, 6, 2], 12)
