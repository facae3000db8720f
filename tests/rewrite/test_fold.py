"""Constant folding and common subexpressions."""

import numpy as np
import pytest

import hidet_ops as ops
from hidet_core import Operator, Task, asarray, compute, input_like, known_values, optimize, recording, symbol
from hidet_core.graph.flow_graph import trace_from
from hidet_core.ir import Symbol
from hidet_rewrite import register_pass
from tests.support.graphs import assert_same_results, names, trace, weight

fold, merge = (each for each in register_pass() if each.phase == "fold")
n, m = Symbol("n"), Symbol("m")


def recorded(program, *shapes, dtype="float32"):
    with recording():
        return trace(program, *shapes, dtype=dtype)


def all_names(graph):
    return [op.name for op in graph.nodes]


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "bfloat16", "float32", "float64"])
def test_arithmetic_on_literals_becomes_a_literal(dtype):
    graph = recorded(lambda x: x + ops.sqrt(asarray([[0.0, 7.0]])).astype(dtype).transpose(), [2, 1], dtype=dtype)
    folded = fold(graph)
    assert all_names(folded) == ["Add"]
    assert_same_results(graph, folded)
    assert fold(folded) is folded


def test_special_values_survive_folding():
    graph = recorded(
        lambda: [asarray([-1.0, 0.0, -1.0]) / asarray([0.0, 0.0, np.inf]), asarray(np.uint64(2**64 - 2)) + 1]
    )
    assert fold(graph).nodes == []
    assert_same_results(graph, fold(graph))


def test_weights_are_neither_read_nor_made():
    graph = recorded(lambda x: x * weight(20).sum(0) + ops.tile(asarray([1.0, 2.0]), [10]), [20])
    assert fold(graph) is graph


def test_arithmetic_on_sizes_becomes_one_operator():
    def program(x):
        shape = ops.from_values(x.shape, [2], "int64")
        return [ops.concat([shape[:1] * shape[1:], shape], 0), x * ops.sqrt(shape[1].astype("float32")), (shape * 0)[0]]

    with recording(["shape"]):
        graph = trace(program, [n, m])
    folded = fold(graph)
    assert all_names(folded) == ["FromValues", "FromValues", "Multiply"]
    assert str(known_values(folded.outputs[0])) == "(m * n, n, m)"
    assert {op.sources for op in folded.nodes} == {("shape",)}
    assert_same_results(graph, folded, np.ones((2, 5)))
    assert fold(folded) is folded


def test_long_runs_of_symbolic_values_stay_as_arithmetic():
    graph = recorded(lambda x: ops.arange(100) + x.shape[0], [n])
    assert "FromValues" not in all_names(fold(graph))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x: asarray(1) / asarray(0), "divided by zero"),
        (lambda x: asarray(1) / ops.from_values([x.shape[0]], []), "divided by zero"),
        (lambda x: ops.take(asarray([1, 2]), asarray(2)), "out of range"),
    ],
)
def test_an_error_is_not_folded_away(program, message):
    optimized = optimize(recorded(program, [n]))
    with pytest.raises(ValueError, match=message):
        optimized(weight(0))


def test_repeated_work_is_merged_with_its_names():
    x = symbol([n, 4])
    with recording(["first"]):
        a = ops.softmax(x * 2.0, 1).reshape([n * 2, 2])
    with recording(["second"]):
        b = ops.softmax(x * 2.0, -1).reshape([-1, 2])
    graph = trace_from([a - b, b])
    merged = merge(graph)
    assert all_names(merged) == ["Multiply", "Softmax", "Reshape", "Subtract"]
    assert merged.nodes[1].sources == ("first", "second")
    assert graph.nodes[1].sources == ("first",)
    assert_same_results(graph, merged)
    assert merge(merged) is merged


class ShiftOp(Operator):
    """A careless operator, whose attributes need not tell what it computes."""

    def __init__(self, x, amount=1, label=None):
        node = input_like(x, "x")
        y = compute("y", x.shape, lambda i: node[i] + amount)
        super().__init__([x], {"label": label}, Task("shift", [node], [y]))


def shift(x, amount=1, label=None):
    return ShiftOp(x, amount, label).outputs[0]


LONG = np.zeros(5000)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: [x * 0.0, x * -0.0],
        lambda x: [x * asarray(1), x * asarray(True)],
        lambda x: [x * asarray(2.0), x * asarray([2.0])],
        lambda x: [x - 1.0, 1.0 - x],
        lambda x: [ops.sin(x), ops.cos(x)],
        lambda x: [ops.pad(x, [1, 1], value=0.0), ops.pad(x, [1, 1], value=-0.0)],
        lambda x: [ops.full([20], n, "int64"), ops.full([20], m, "int64")],
        lambda x: [x + asarray(np.ones(20)), x + asarray(np.ones(20))],
        lambda x: [ops.barrier(x), ops.barrier(x)],
        lambda x: [shift(x, 1), shift(x, 2)],
        lambda x: [shift(x, label=1), shift(x, label=1.0), shift(x, label=True), shift(x, label="1")],
        lambda x: [shift(x, label=LONG), shift(x, label=np.where(np.arange(5000) == 2500, 1, LONG))],
    ],
)
def test_lookalikes_are_kept_apart(program):
    graph = recorded(program, [20])
    assert len(set(merge(graph).outputs)) == len(graph.outputs)


def test_a_strangers_operator_is_merged_by_what_it_computes():
    label = {"axes": [1, (2.0, None)]}
    graph = trace(lambda x: [shift(x, amount, dict(label)) for amount in (1, 2, 2, 1)], [2])
    a, b, c, d = merge(graph).outputs
    assert (a is d, b is c, a is b) == (True, True, False)


def test_a_long_chain_written_twice():
    def chain(x):
        for _ in range(1500):
            x = ops.sin(x)
        return x

    assert len(names(optimize(trace(lambda x: chain(x) + chain(x), [2])))) == 1501
