import inspect
import textwrap

import numpy as np
import pytest

from hidet_core import HidetValueError, symbol
from hidet_lang import as_tensor_pointer, attrs, grid, inline, lane, register_tensor, script, vload, vstore, workspace
from hidet_lang.types import f32, i32, i64
from tests.support.kernels import build_scripted, run_scripted


def text(source):
    return textwrap.dedent(source).strip()


def test_what_python_knows_is_folded_away():
    scale, doubled = 3, False

    @script
    def kernel(a: f32[4, 8], b: ~f32, n: i32):
        for row in [0, 2]:
            for j in range(1, 8, 2):
                offset = row * 8 + j
                if doubled:
                    b[offset] = 0.0
                elif j < 8 and n > 0:
                    b[offset] = a[row, j] * scale

    assert str(kernel) == text("""
        def kernel(a: float32[4, 8], b: ~float32, n: int32):
            for i in range(4):
                if i32(0) < n:
                    b[i * 2 + 1] = a[0, i * 2 + 1] * 3.0
            for i_1 in range(4):
                if i32(0) < n:
                    b[16 + (i_1 * 2 + 1)] = a[2, i_1 * 2 + 1] * 3.0
    """)


def test_only_a_name_assigned_twice_is_a_variable():
    @script
    def kernel(a: f32[8]):
        total, count = 0.0, 8
        for i in grid(count, attrs="u"):
            before = total
            total += a[i]
            a[i] = before

    assert str(kernel) == text("""
        def kernel(a: float32[8]):
            total: float32 = 0.0
            for i in unroll(8):
                before: float32 = total
                total = total + a[i]
                a[i] = before
    """)


def test_neighbouring_parallel_loops_become_one():
    @script
    def kernel(a: f32[2, 3, 4]):
        for i, j, k in grid(2, 3, 4, attrs="ppv"):
            a[i, j, k] = 1

    assert str(kernel) == text("""
        def kernel(a: float32[2, 3, 4]):
            for i in parallel(6):
                for i_1 in vector(4):
                    a[i // 3, i - i // 3 * 3, i_1] = 1.0
    """)


def test_control_flow_runs_as_in_python():
    def steps(n):
        count = 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            count += 1
            if 20 <= count < 1000:
                break
        for k in range(count, 0, -3):
            count += k
        return count

    inlined = inline(steps)

    def write(x, y):
        @script
        def kernel():
            for i in grid(30, attrs="p"):
                y[i] = inlined(x[i])

        return kernel

    numbers = np.arange(1, 31)
    assert run_scripted(write, [numbers], [30], "int64").tolist() == [steps(int(n)) for n in numbers]


def test_and_does_not_read_what_its_left_side_rules_out():
    def write(x, y):
        @script
        def kernel():
            for i in range(4):
                far = x[i] * 2**40
                y[i] = 1 if far < 4 and x[far] == 0 else 2

        return kernel

    assert run_scripted(write, [np.array([0, 5, 0, 9])], [4], "int64").tolist() == [1, 2, 1, 2]


def test_internal_functions_vectors_and_views():
    @script
    def reverse_pairs(source: ~f32, target: f32[2, 4], gain: f32):
        attrs.func_kind = "cpu_internal"
        pair = register_tensor(f32.vector(4), [2])
        for i in grid(2, attrs="u"):
            pair[i] = vload(~source[4 * i], 4) * gain
        vstore(~target[0, 0], pair[1])
        vstore(~target[1, 0], pair[0], 3)
        target[1, 3] = lane(pair[1], 2)

    def write(x, y):
        @script
        def kernel(a: f32[3, 8], b: f32[3, 8]):
            for i in grid(3, attrs="p"):
                scratch = workspace(f32, [2, 4])
                reverse_pairs(~a[i, 0], scratch, 2)
                flat = as_tensor_pointer(~scratch[0, 0], f32, [8])
                for j in range(8):
                    b[i, j] = flat[j]

        return kernel

    x = np.arange(24, dtype=np.float32).reshape(3, 8)
    np.testing.assert_array_equal(run_scripted(write, [x], [3, 8]), 2 * x[:, [4, 5, 6, 7, 0, 1, 2, 6]])


def test_each_thread_has_its_own_workspace():
    def write(x, y):
        rows, length = x.shape

        @script
        def kernel():
            for i in grid(rows, attrs="p"):
                row = workspace(i64, [length])
                for j in range(length):
                    row[length - 1 - j] = x[i, j]
                for j in range(length):
                    y[i, j] = row[j]

        return kernel

    compiled = build_scripted(write, [symbol(["m", "n"], "int64")], ["m", "n"], "int64")
    for shape in (500, 3000), (3, 0), (2, 7):
        x = np.random.randint(0, 1 << 40, shape)
        np.testing.assert_array_equal(compiled(x).numpy(), x[:, ::-1])


def unknown_name(a: f32[4]):
    a[0] = missing  # noqa: F821


def wrong_rank(a: f32[4]):
    a[0, 1] = 1.0


def early_return(a: f32[4]):
    for _ in range(4):
        return


def foreign_statement(a: f32[4]):
    del a


def vector_in_scalar(a: f32[4]):
    a[0] = vload(~a[0], 4)


def out_of_scope(a: f32[4]):
    for i in range(4):
        last = a[i]
    a[0] = last


def bad_letters(a: f32[4]):
    for i in grid(4, attrs="pp"): a[i] = 0  # fmt: skip  # noqa: E701


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (unknown_name, "'missing' is not defined"),
        (wrong_rank, "needs 1 indices, not 2"),
        (early_return, "cannot return from inside a loop"),
        (foreign_statement, "Delete is not part of the kernel language"),
        (vector_in_scalar, "cannot put a float32x4 into a float32"),
        (out_of_scope, "'last' is not defined"),
        (bad_letters, "needs as many letters"),
    ],
)
def test_errors_point_at_the_line(function, message):
    lines, first = inspect.getsourcelines(function)
    with pytest.raises(HidetValueError, match=message) as caught:
        script(function)
    assert str(caught.value).startswith(f"{__file__}:{first + len(lines) - 1}: ")
    assert lines[-1].strip() in str(caught.value)


def test_parameters_need_types():
    with pytest.raises(HidetValueError, match="the parameter a needs a type"):

        @script
        def kernel(a):
            pass
