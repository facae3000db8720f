import inspect

import pytest

import hidet
from hidet.lang import as_tensor_pointer, attrs, grid, register_tensor, script, vload, vstore
from hidet.lang.cuda import threadIdx
from hidet.lang.types import f32, f64, i32
from hidet_core.ir import if_then_else
from hidet_lang.ir import InvalidKernel, verify


def constant(y: f32[10]):
    y[10] = 0  # here


def negative(y: f32["n"]):  # noqa: F821
    y[0] = y[-1]  # here


def loop_bound(y: f32[10]):
    for i in range(11):
        y[i] = 0  # here


def under_a_flag(flag: f32[1], y: f32[10]):
    for i in range(11):
        if flag[0] > 0:
            y[i] = 0  # here


def inner_axis(y: f32[4, 4]):
    for i, j in grid(3, 5, attrs="pp"):
        y[i, j] = 0  # here


def guard_off_by_one(y: f32[1000]):
    for i in range(1_000_000):
        if i <= 1000:
            y[i] = 0  # here


def else_branch(y: f32[10]):
    for i in range(16):
        if i < 4:
            y[i] = 0
        else:
            y[i] = 1  # here


def triangle(y: f32[10]):
    for i in range(10):
        for j in range(i):
            y[j + 2] = 0  # here


def inside_a_run_time_loop(y: f32["n"]):  # noqa: F821
    tile = register_tensor(f32, [4])
    for i, j in grid(y.shape[0], 8):
        tile[j] = y[i]  # here


def vector_tail(y: f32[10]):
    for i in range(0, 10, 4):
        vstore(~y[i], vload(~y[0], 4))  # here


def wider_view(y: f32[10]):
    pairs = as_tensor_pointer(~y[2], f64, [5])
    for i in range(5):
        pairs[i] = 0  # here


def too_many_threads(y: f32[100]):
    attrs.func_kind = "cuda_kernel"
    attrs.cuda.grid_dim, attrs.cuda.block_dim = 1, 128
    y[threadIdx.x] = 0  # here


@pytest.mark.parametrize(
    "kernel",
    [
        *(constant, negative, loop_bound, inner_axis, guard_off_by_one, else_branch, triangle),
        *(inside_a_run_time_loop, vector_tail, wider_view, too_many_threads, under_a_flag),
    ],
)
def test_an_access_that_is_certain_to_be_out_of_bounds_is_refused_at_its_line(kernel):
    lines, first = inspect.getsourcelines(kernel)
    [line] = [first + i for i, text in enumerate(lines) if "# here" in text]
    with pytest.raises(InvalidKernel, match=rf"test_bounds.py:{line}: .*(out of bounds|reaches outside)"):
        verify(script(kernel))


def test_guarded_accesses_build_and_stay_inside():
    with hidet.script_module() as module:

        @script
        def launch(y: f32[10], n: i32):
            for i in range(16):
                if i < 10:
                    y[i] += 1
                if i < n:
                    y[i] += 1
                if i >= 10 or y[i] < 0:
                    pass
                else:
                    y[i] += if_then_else(i > 0, y[i - 1] * 0, 0) + 1
            for i in range(100):
                if i == 10:
                    break
                y[i] += 1
            for i in (9, 10, 11):
                if i < n:
                    y[i] += 0
            for i in range(3):
                for _ in range(n - 8 * i):
                    y[8 * i] += 0
                vstore(~y[4 * i], vload(~y[4 * i], 4, min(4, 10 - 4 * i)) + 1, min(4, 10 - 4 * i))
            for _ in range(0):
                y[10] = 0

    module.build()(y := hidet.zeros([10]), 10)
    assert y.tolist() == [5] * 10


def test_a_kernel_is_checked_on_the_arguments_that_its_launch_gives():
    with hidet.script_module() as module:

        @script
        def fill(y: ~f32, n: i32):
            attrs.func_kind = "cpu_kernel"
            for i in range(n):
                y[i] = 1

        @script
        def launch(y: f32[10]):
            fill(~y[2], 9)

    with pytest.raises(InvalidKernel, match=r"reaches outside y, a float32\[10\]"):
        module.build()
