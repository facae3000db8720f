"""Operators, and the graphs that their traces form."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hidet_ops as ops
from hidet_core import (
    FlowGraph,
    HidetTypeError,
    HidetValueError,
    Operator,
    Task,
    asarray,
    compute,
    input_like,
    recording,
    symbol,
    trace_from,
)
from hidet_core.graph.parameters import opaque_constant
from hidet_core.ir import Symbol
from tests.support.graphs import assert_same_results, trace, weight


class StepsOp(Operator):
    """Two outputs, one of which is shorter than the input."""

    def __init__(self, x, lag=1):
        node = input_like(x, "x")
        steps = compute("steps", [x.shape[0] - lag], lambda i: node[i + lag] - node[i])
        signs = compute("signs", x.shape, lambda i: node[i] < 0)
        super().__init__([x], {"lag": lag}, Task("steps", [node], [steps, signs]))


def test_an_operator_computes_on_concrete_inputs():
    steps, signs = StepsOp(asarray([1.0, -2.0, 4.0])).outputs
    assert (steps.tolist(), signs.tolist(), steps.trace) == ([-3.0, 6.0], [False, True, False], None)


def test_an_operator_records_on_symbolic_inputs():
    x = symbol(["n"], device="cuda:1")
    op = StepsOp(x, lag=2)
    assert [y.trace for y in op.outputs] == [(op, 0), (op, 1)]
    assert [y.signature() for y in op.outputs] == ["float32[n - 2]", "bool[n]"]
    assert (op.name, op.inputs, op.attrs, str(op.device), op.build_target) == (
        "Steps",
        [x],
        {"lag": 2},
        "cuda:1",
        "cuda",
    )
    assert repr(op) == "Steps(float32[n], lag=2)"


def test_recording_defers_work_on_weights_in_this_thread_only():
    w = weight(3)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with recording(["node"]) as scope:
            doubled, elsewhere = w * 2, pool.submit(ops.negative, w).result()
            varying, sized = doubled + symbol([3]), doubled + ops.full([3], Symbol("n"), "float32")
    assert (doubled.is_symbolic(), elsewhere.is_symbolic(), (w * 2).is_symbolic()) == (True, False, False)
    assert (doubled.is_const, varying.is_const, sized.is_const) == (True, False, False)
    assert (doubled.op in scope.operators, doubled.op.sources) == (True, ("node",))
    assert trace_from(doubled)().tolist() == (w * 2).tolist()


def test_operators_check_their_inputs():
    with pytest.raises(HidetTypeError, match="asarray converts"):
        StepsOp(np.ones(3))
    with pytest.raises(HidetValueError, match="on both cpu and cuda"):
        Operator([symbol([2]), symbol([2], device="cuda")], {}, None)
    with pytest.raises(HidetValueError, match="takes other inputs"):
        Operator([symbol([2])], {}, StepsOp(symbol([3])).task)


def test_nodes_are_ordered_shared_and_counted():
    x, w = symbol([3]), weight(3)
    ops.sin(x)
    square = x * x
    y = ops.exp(square) + (square - w)
    graph = trace_from([y, square])
    assert [op.name for op in graph.nodes] == ["Multiply", "Exp", "Subtract", "Add"]
    assert graph.inputs == [x]
    assert [graph.usage_count[t] for t in (x, square, w, y)] == [2, 3, 1, 1]


def test_the_empty_graph():
    graph = FlowGraph(outputs=[])
    assert (graph.nodes, graph.inputs, graph.usage_count, graph.forward([])) == ([], [], {}, [])
    assert str(graph) == "graph():\n    return"


def test_inputs_must_be_complete_and_distinct():
    x, y = symbol([2]), symbol([2])
    assert trace_from(-y, [x, y]).inputs == [x, y]
    for inputs, message in (None, "must give their order"), (x, "not among"), ([x, y, x], "distinct"):
        with pytest.raises(HidetValueError, match=message):
            trace_from(x + y, inputs)
    with pytest.raises(HidetValueError, match="symbolic"):
        trace_from(-x, [x, weight(2)])
    with pytest.raises(HidetTypeError, match="outputs of a graph"):
        trace_from([x, 1.0])


def test_calling_gives_one_tensor_or_a_list():
    w, x = weight(2), asarray([1.0, 2.0])
    assert trace(lambda x: -x, [2])(x).tolist() == [-1.0, -2.0]
    assert trace(lambda x: [x, w], [2])(x) == [x, w]


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_forward_binds_sizes_in_attributes_too(rows):
    graph = trace(lambda x: x.reshape([x.shape[0] * 2, 3]) + ops.full([], x.shape[0], "float32"), ["n", 6])
    x = weight(rows, 6)
    np.testing.assert_array_equal(graph(x).numpy(), x.numpy().reshape(rows * 2, 3) + rows, strict=True)


def test_forward_on_symbols_traces_into_another_graph():
    with recording(["inner"]):
        inner = trace(lambda x: StepsOp(x).outputs[0], ["n"])
    outer = trace(lambda x: inner(inner(x.reshape([-1]))), ["n", 2])
    assert outer.outputs[0].signature() == "float32[n * 2 - 2]"
    assert [op.sources for op in outer.nodes] == [(), ("inner",), ("inner",)]
    assert outer(asarray([[0.0, 1.0], [4.0, 9.0]])).tolist() == [2.0, 2.0]


def test_with_inputs_pins_sizes():
    graph = trace(lambda x, y: x.reshape([-1]) + y, ["n", 2], ["m"])
    graph.input_names = ["x", "y"]
    pinned = graph.with_inputs([symbol([3, 2]), symbol([6])])
    assert (pinned.outputs[0].shape, pinned.input_names) == ((6,), ["x", "y"])
    assert_same_results(pinned, graph)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ([], HidetTypeError, "takes 2 inputs"),
        ([np.ones(3), asarray([1.0])], HidetTypeError, "must be a Tensor"),
        ([asarray([1, 2]), asarray([1.0])], HidetTypeError, "has dtype int64"),
        ([asarray([[1.0]]), asarray([1.0])], HidetValueError, "has rank 2"),
        ([asarray([1.0, 2.0]), asarray([1.0])], HidetValueError, "has size 1 on axis 0"),
        ([asarray([1.0]), asarray([1.0])], HidetValueError, "cannot have a negative size"),
    ],
)
def test_forward_checks_its_inputs(inputs, error, message):
    graph = trace(lambda x, y: StepsOp(x + y, lag=2).outputs, ["n"], ["n"])
    with pytest.raises(error, match=message):
        graph.forward(inputs)


def test_text():
    x, w = symbol(["n"]), weight(1)
    with recording(["scale\n1"]):
        y = x * 0.1 * w
    large = asarray(2**40 + 1)
    assert str(trace_from([*StepsOp(y).outputs, w, large, opaque_constant(large)])).splitlines() == [
        "graph(input_0: float32[n]):",
        "    t0: float32[n] = Multiply(input_0, float32(0.1))  # 'scale\\n1'",
        "    w1: float32[1] = constant",
        "    t2: float32[n] = Multiply(t0, w1)  # 'scale\\n1'",
        "    t3: float32[n - 1], t4: bool[n] = Steps(t2, lag=1)",
        "    w5: int64[] = constant",
        "    return t3, t4, w1, int64(1099511627777), w5",
    ]


def test_a_guard_outlives_its_operator_when_the_graph_is_traced_into_another():
    a, b = symbol(["m"]), symbol(["n"])
    inner = trace_from(a + b, [a, b]).with_outputs([-a])
    x, y = symbol(["p"]), symbol(["q"])
    outer = trace_from(inner(x, y), [x, y])
    assert outer(asarray([1.0]), asarray([2.0])).tolist() == [-1]
    with pytest.raises(HidetValueError, match=r"p = 1 .* q = 2"):
        outer(asarray([1.0]), asarray([2.0, 3.0]))
