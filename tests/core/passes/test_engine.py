"""What the engine guarantees, whatever a rule does."""

import pytest

import hidet_ops as ops
from hidet_core import Operator, PluginError, Task, TensorPattern, compute, input_like, op_pattern, recording, symbol
from hidet_core.graph.flow_graph import trace_from
from hidet_core.passes.rewrite import subgraph_rewrite_pass
from tests.support.graphs import Rewrite, assert_same_results, names, trace, weight

a, b = TensorPattern.tensors(2)
negated = -a
CANCEL = Rewrite([-negated], lambda m: [m[a]], "cancel")
SUBTRACT = Rewrite([a + -b], lambda m: [m[a] - m[b]], "subtract")


def rewritten(graph, *rules):
    return subgraph_rewrite_pass(rules)(graph)


def test_a_value_read_outside_the_match_prevents_it():
    graph = trace(lambda x, y: (y + (z := -x)) * ops.exp(z), [2], [2])
    assert rewritten(graph, SUBTRACT) is graph


def test_a_graph_output_inside_the_match_prevents_it():
    graph = trace(lambda x, y: [z := -x, y + z], [2], [2])
    assert rewritten(graph, SUBTRACT) is graph


def test_shared_work_on_weights_does_not():
    with recording():
        graph = trace(lambda x: [x + (z := -weight(20)), x * z], [20])
    result = rewritten(graph, SUBTRACT)
    assert names(result) == ["Subtract", "Multiply"]
    assert_same_results(graph, result)


def test_a_match_is_taken_once_its_other_reader_is_gone():
    graph = trace(lambda x, y: [y + (z := -x), ops.exp(y) - z], [2], [2])
    ignore = Rewrite([a - b], lambda m: [m[a]] if m[a].op else None)
    assert names(rewritten(graph, SUBTRACT, ignore)) == ["Subtract", "Exp"]


def test_outputs_may_become_inputs_and_repeat():
    graph = trace(lambda x: [y := ops.negative(-x), y, ops.exp(y)], [2])
    graph.input_names, graph.output_names = ["x"], ["p", "q", "r"]
    result = rewritten(graph, CANCEL)
    assert result.outputs[:2] == graph.inputs * 2
    assert (names(result), result.input_names, result.output_names) == (["Exp"], ["x"], ["p", "q", "r"])


def test_one_result_may_be_replaced_by_another():
    first, second = a + b, a * b
    swap = Rewrite([first, second], lambda m: [m[second], ops.exp(m[a])])
    result = rewritten(trace(lambda x, y: [(s := x + y) - x * y, s], [2], [2]), swap)
    assert [x.op.name for x in result.outputs[0].op.inputs] == ["Multiply", "Exp"]
    assert result.outputs[1].op.name == "Multiply"


def test_operators_behind_an_input_are_out_of_reach():
    middle = -symbol([2])
    graph = trace_from(-middle, [middle])
    assert rewritten(graph, CANCEL) is graph


def test_the_given_graph_is_left_as_it_was():
    graph = trace(lambda x, y: ops.exp(y + -x) * y, [2], [2])
    before = str(graph), [(op, list(op.inputs), list(op.outputs)) for op in graph.nodes], dict(graph.usage_count)
    assert names(rewritten(graph, SUBTRACT)) == ["Subtract", "Exp", "Multiply"]
    assert before == (str(graph), [(op, op.inputs, op.outputs) for op in graph.nodes], graph.usage_count)


def test_new_operators_carry_the_names_of_those_they_replace():
    x, y = symbol([2]), symbol([2])
    with recording(["flip"]):
        z = -x
    with recording(["sum"]):
        z = y + z
    with recording(["last"]):
        z = ops.exp(z)
    assert [op.sources for op in rewritten(trace_from(z, [x, y]), SUBTRACT).nodes] == [("flip", "sum"), ("last",)]


def test_guards_outlive_their_operators():
    graph = trace(lambda x, y: x - y, ["n"], ["m"])
    result = rewritten(graph, Rewrite([a - b], lambda m: [m[a]]))
    assert result.nodes == []
    with pytest.raises(ValueError, match="must broadcast"):
        result(weight(2), weight(3))


def test_what_comes_to_depend_on_weights_alone_is_constant():
    w = weight(20)
    result = rewritten(trace(lambda x: ops.exp(-x), [20]), Rewrite([negated], lambda m: [w]))
    assert result.outputs[0].is_const


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda m: [m[a].astype("float16")], r"replaced float32\[2\] by float16\[2\]"),
        (lambda m: [m[a].unsqueeze(0)], r"replaced float32\[2\] by float32\[1, 2\]"),
        (lambda m: [m[a][:1]], r"replaced float32\[2\] by float32\[1\]"),
        (lambda m: [m[a], m[a]], "must return None or 1 tensors"),
        (lambda m: [2.0], "must return None or 1 tensors"),
        (lambda m: 1 / 0, "failed on the node 'flip': ZeroDivisionError"),
    ],
)
def test_a_broken_rule_is_named(target, message):
    with recording(["flip"]):
        graph = trace(lambda x: -x, [2])
    with pytest.raises(PluginError, match=f"rule 'broken' .*{message}"):
        rewritten(graph, Rewrite([negated], target, "broken"))


def test_a_size_that_cannot_be_shown_equal_declines():
    graph = trace(lambda x, y: x - y, ["n"], ["m"])
    assert rewritten(graph, Rewrite([a - b], lambda m: [m[b]])) is graph


def test_rules_that_undo_each_other_are_named():
    expand = Rewrite([a - b], lambda m: [m[a] + -m[b]], "expand")
    with pytest.raises(PluginError, match=r"does not terminate.*'expand'.*'subtract'"):
        rewritten(trace(lambda x, y: x - y, [2], [2]), SUBTRACT, expand)


def test_returning_the_match_itself_is_no_rewrite():
    graph = trace(lambda x: -x, [2])
    assert rewritten(graph, Rewrite([negated], lambda m: [m[negated]])) is graph


def test_operators_with_effects_are_not_matched():
    class NoiseOp(Operator):
        effectful = True

        def __init__(self, x):
            node = input_like(x, "x")
            super().__init__([x], {}, Task("noise", [node], [compute("y", x.shape, lambda i: node[i])]))

    graph = trace(lambda x: NoiseOp(x).outputs[0], [2])
    assert rewritten(graph, Rewrite([op_pattern(NoiseOp, [a])], lambda m: [m[a]])) is graph


def test_a_long_chain_needs_no_recursion():
    def program(x):
        for _ in range(5001):
            x = -x
        return x

    graph = trace(program, [2])
    assert len(str(graph).splitlines()) == 5003
    assert names(rewritten(graph, CANCEL)) == ["Negative"]
