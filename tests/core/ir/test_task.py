"""Compute definitions, what a Task derives from them, their guards, and their NumPy evaluation."""

import numpy as np
import pytest

from hidet_core import (
    Guards,
    HidetIndexError,
    HidetTypeError,
    HidetValueError,
    Task,
    arg_reduce,
    compute,
    reduce,
    scan,
    tensor_input,
)
from hidet_core.ir import Failure, Symbol, cast, fail, if_then_else, primitives, reshape_indices, select
from hidet_core.ir.evaluate import evaluate_task, size_evaluator

n, m = Symbol("n"), Symbol("m")


def run(shape, element, *arrays, make=compute):
    """The tensor whose element is `element(*inputs, *indices)`."""
    inputs = [tensor_input(f"x{i}", array.dtype, array.shape) for i, array in enumerate(arrays)]
    output = make("y", shape, lambda *indices: element(*inputs, *indices))
    return evaluate_task(Task("test", inputs, [output]), arrays)[0]


def matmul_task():
    a, b = tensor_input("a", "float32", [n, m]), tensor_input("b", "float32", [m, 3])
    return Task("matmul", [a, b], [compute("c", [n, 3], lambda i, j: reduce([m], lambda k: a[i, k] * b[k, j], "sum"))])


def softmax_task():
    x = tensor_input("x", "float32", [2, 5])
    peak = compute("peak", [2], lambda i: reduce([5], lambda k: x[i, k], "max"))
    exp = compute("exp", [2, 5], lambda i, j: primitives.exp(x[i, j] - peak[i]))
    total = compute("total", [2], lambda i: reduce([5], lambda k: exp[i, k], "sum"))
    return Task("softmax", [x], [compute("y", [2, 5], lambda i, j: exp[i, j] / total[i])])


def test_only_outputs_and_reductions_are_stored():
    task = softmax_task()
    assert [node.name for node in task.stages] == ["peak", "total", "y"]
    assert task.formula is None
    assert "y[i0, i1] = exp(x[i0, i1] - peak[i0]) / total[i0]" in repr(task)
    x = np.random.randn(2, 5).astype(np.float32)
    np.testing.assert_allclose(evaluate_task(task, [x])[0], np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-6)


def test_a_chain_of_elementwise_nodes_is_one_formula():
    x = tensor_input("x", "float32", [4])
    doubled = compute("doubled", [4], lambda i: x[i] * 2)
    task = Task("flip", [x], [compute("y", [4], lambda i: doubled[3 - i] + 1)])
    assert str(task.formula.value) == "x[3 - i0] * 2.0 + 1.0"


@pytest.mark.parametrize(
    ("shape", "indices", "is_view"),
    [
        ([n * 2, 3], lambda i, j: reshape_indices([i, j], [n * 2, 3], [n, 6]), True),
        ([n, 1, 6], lambda i, j, k: (i, k), True),
        ([6, n], lambda i, j: (j, i), False),
        ([n, 3], lambda i, j: (i, j), False),
        ([6], lambda j: (0, j), False),
    ],
)
def test_views(shape, indices, is_view):
    x = tensor_input("x", "float32", [n, 6])
    assert Task("move", [x], [compute("y", shape, lambda *at: x[indices(*at)])]).is_view is is_view


def test_a_task_without_inputs_is_no_view():
    assert not Task("range", [], [compute("y", [3], lambda i: i)]).is_view


def test_symbols_and_work():
    task = matmul_task()
    assert task.symbols == [n, m]
    assert size_evaluator({n: 5, m: 7})(task.work) == 105
    assert Task("size", [], [compute("y", [], lambda: m)]).symbols == [m]


def test_malformed_definitions():
    x, stray = tensor_input("x", "float32", [4]), tensor_input("stray", "float32", [4])
    y = compute("y", [4], lambda i: stray[i])
    with pytest.raises(HidetValueError, match="reads 'stray'"):
        evaluate_task(Task("bad", [x], [y]), [np.zeros(4, np.float32)])
    for inputs, outputs in ([y], [y]), ([x], [x]), ([x], []), ([x], [y, y]):
        with pytest.raises(HidetTypeError):
            Task("bad", inputs, outputs)
    with pytest.raises(HidetIndexError, match="needs 1 indices"):
        x[0, 0]
    with pytest.raises(HidetTypeError, match="must be integers"):
        x[0.5]
    with pytest.raises(HidetValueError, match="did you mean 'sum'"):
        reduce([4], lambda k: x[k], "summ")
    with pytest.raises(HidetValueError, match="cannot depend on an index"):
        compute("y", [4], lambda i: reduce([i], lambda k: x[k], "sum"))


@pytest.mark.parametrize(("rows", "depth"), [(4, 5), (1, 1), (0, 5), (4, 0)])
def test_one_definition_serves_every_size(rows, depth):
    a, b = np.random.randn(rows, depth).astype(np.float32), np.random.randn(depth, 3).astype(np.float32)
    (c,) = evaluate_task(matmul_task(), [a, b], {n: rows, m: depth})
    np.testing.assert_allclose(c, a @ b, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("kind", "reference"),
    [("sum", np.sum), ("avg", np.mean), ("prod", np.prod), ("max", np.max), ("min", np.min)],
)
def test_reductions_over_several_axes(kind, reference):
    x = np.random.randn(2, 3, 4).astype(np.float32)
    x[0, 1, 2] = np.nan
    y = run([3], lambda x, j: reduce([2, 4], lambda i, k: x[i, j, k], kind), x)
    np.testing.assert_allclose(y, reference(x, axis=(0, 2)), rtol=1e-5, strict=True)


def test_nested_reductions_and_bodies_that_ignore_an_axis():
    x = np.arange(24).reshape(2, 3, 4)
    y = run([2], lambda x, i: reduce([3], lambda j: reduce([4], lambda k: x[i, j, k], "max") * j, "sum"), x)
    assert y.tolist() == (x.max(2) * np.arange(3)).sum(1).tolist()
    assert run([2], lambda i: reduce([5], lambda k: i + 1, "sum")).tolist() == [5, 10]


@pytest.mark.parametrize(
    ("kind", "expected"), [("sum", 0), ("prod", 1), ("max", -np.inf), ("and", True), ("or", False)]
)
def test_reducing_nothing(kind, expected):
    assert run([], lambda x: reduce([0], lambda k: x[k], kind), np.zeros(0, np.float32)) == expected


def test_half_precision_sums_accumulate_in_float32():
    y = run([], lambda x: reduce([4096], lambda k: x[k], "sum"), np.ones(4096, np.float16))
    assert (y.dtype, y) == (np.float16, 4096)


def test_arg_reduce_takes_the_first_extreme_and_counts_nan_as_one():
    x = np.array([[1, 3, 3, 1], [0, np.nan, 9, np.nan]], np.float32)
    for kind, expected in ("max", [1, 1]), ("min", [0, 1]):
        assert run([2], lambda x, i, kind=kind: arg_reduce(4, lambda k: x[i, k], kind), x).tolist() == expected


@pytest.mark.parametrize(
    ("exclusive", "reverse", "expected"),
    [(False, False, [1, 3, 6]), (True, False, [0, 1, 3]), (False, True, [6, 5, 3]), (True, True, [5, 3, 0])],
)
def test_scans(exclusive, reverse, expected):
    def make(name, shape, element):
        return scan(name, shape, element, 1, exclusive=exclusive, reverse=reverse)

    assert run([1, 3], lambda x, i, j: x[i, j], np.array([[1, 2, 3]]), make=make).tolist() == [expected]


def test_only_if_then_else_shields_a_load():
    x = np.array([5, 6])
    assert run([3], lambda x, i: if_then_else(i < 2, x[i], -1), x).tolist() == [5, 6, -1]
    with pytest.raises(HidetIndexError, match=r"reads outside x0\[2\]"):
        run([3], lambda x, i: select(i < 2, x[i], -1), x)


def test_a_failure_is_raised_only_where_it_is_reached():
    def checked(x, i):
        return if_then_else(x[i] != 0, 6 // x[i], fail(Failure.DIVISION_BY_ZERO, "int64"))

    assert run([2], checked, np.array([2, 3])).tolist() == [3, 2]
    assert run([0], checked, np.zeros(0, np.int64)).tolist() == []
    with pytest.raises(HidetValueError, match="divided by zero in test"):
        run([2], checked, np.array([2, 0]))


def test_sizes_evaluate_through_any_primitive():
    value = size_evaluator({n: 7, m: 0})
    sizes = [3, n // 2, n % 4, n // m, primitives.max(n - 9, 0), cast(primitives.floor(n * 1.5), "int64"), n < m]
    assert [value(size) for size in sizes] == [3, 3, 3, 0, 0, 10, 0]


def test_guards_keep_only_what_cannot_be_decided():
    guards = Guards()
    guards.require(n >= 0, "never shown")
    guards.require(n >= 3, "the window must fit")
    assert guards.unify(n * m + 1, n, "equal") is n
    assert guards.unify(m, 4, "equal") == 4
    assert [str(guard.condition) for guard in guards] == ["3 <= n", "m * n + 1 == n", "m == 4"]
    with pytest.raises(HidetValueError, match="one more"):
        guards.unify(n, n + 1, "one more")


def test_broadcasting():
    guards = Guards()
    assert guards.broadcast([n, 1, 0], [m, 1], []) == (n, m, 0)
    assert list(guards) == []
    assert guards.broadcast([n], [m]) == (n,)
    assert [str(guard.condition) for guard in guards] == ["n == m"]
    with pytest.raises(HidetValueError, match=r"\[2\] and \[3\] must broadcast"):
        guards.broadcast([2], [3])


def test_a_load_in_a_loop_that_never_runs_does_not_stray():
    x = tensor_input("x", "float32", [2])
    assert compute("y", [-n], lambda i: x[i + 2]).ndim == 1
    with pytest.raises(IndexError, match="outside"):
        compute("y", [1 - n], lambda i: x[i + 2])
