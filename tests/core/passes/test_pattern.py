"""What patterns match."""

import pytest

import hidet_ops as ops
from hidet_core import HidetTypeError, HidetValueError, PluginError, TensorPattern, op_pattern
from hidet_core.passes.rewrite import subgraph_rewrite_pass
from hidet_ops.arithmetic import AddOp
from hidet_ops.matmul import MatmulOp
from hidet_ops.transform import ConcatOp
from tests.support.graphs import Rewrite, assert_same_results, names, trace, weight


def matches(graph, outputs):
    found = []
    subgraph_rewrite_pass([Rewrite(outputs, found.append)])(graph)
    return found


def test_a_match_holds_tensors_and_operators():
    a, b = TensorPattern.tensors(2)
    negated = -a
    difference = negated - b
    (matched,) = matches(trace(lambda x, y: ops.exp(-x - y), [2], [3, 2]), [difference])
    assert (matched[a].shape, matched[b].shape) == ((2,), (3, 2))
    assert matched[difference.op()].inputs == [matched[negated], matched[b]]
    assert matched[negated.op()].name == "Negative"
    assert a.op() is None


def test_only_commutative_operators_match_both_ways():
    a, b = TensorPattern.tensors(2)
    assert len(matches(trace(lambda x, y: y + -x, [2], [2]), [-a + b])) == 1
    assert len(matches(trace(lambda x, y: y - -x, [2], [2]), [-a - b])) == 0
    assert len(matches(trace(lambda x, y: x * y, [2], [2]), [a * b])) == 2
    assert len(matches(trace(lambda x: x * x, [2]), [a * b])) == 1


def test_a_repeated_pattern_means_one_tensor():
    a, b = TensorPattern.tensors(2)
    assert matches(trace(lambda x, y: x * y + y, [2], [2]), [a * b + a])
    assert not matches(trace(lambda x, y, z: x * y + z, [2], [2], [2]), [a * b + a])


def test_distinct_operator_patterns_need_distinct_operators():
    a = TensorPattern.tensor()
    shared, twice = trace(lambda x: (y := -x) - y, [2]), trace(lambda x: -x - -x, [2])
    negated = -a
    assert [len(matches(graph, [negated - negated])) for graph in (shared, twice)] == [1, 0]
    assert [len(matches(graph, [-a - -a])) for graph in (shared, twice)] == [0, 1]


def test_constants_include_what_is_computed_from_them():
    x, c = TensorPattern.tensor(is_symbolic=True), TensorPattern.tensor(is_const=True)
    w = weight(20)
    (matched,) = matches(trace(lambda x: w + x, [20]), [x + c])
    assert matched[c] is w
    assert not matches(trace(lambda x, y: x + y, [20], [20]), [x + c])

    distribute = Rewrite([x - c], lambda m: [m[x] + -m[c]])
    graph = subgraph_rewrite_pass([distribute])(trace(lambda x: x - w, [20]))
    (matched,) = matches(graph, [x + c])
    assert matched[c].is_symbolic()


def test_the_number_of_inputs_must_agree():
    pair = op_pattern(ConcatOp, TensorPattern.tensors(2))
    assert [len(matches(trace(lambda x, n=n: ops.concat([x] * n, 0), [2]), [pair])) for n in (2, 3)] == [1, 0]


def merge_matmuls(count):
    x, weights = TensorPattern.tensor(), TensorPattern.tensors(count)

    def target(matched):
        parts = [matched[w] for w in weights]
        return ops.split(matched[x] @ ops.concat(parts, 1), [w.shape[1] for w in parts], 1)

    return Rewrite([op_pattern(MatmulOp, [x, w]) for w in weights], target)


def test_three_matmuls_that_share_an_input():
    def program(x, other):
        return [ops.relu(x @ weight(4, 5)), other @ weight(4, 3), (x @ weight(4, 6)) + 1.0, x @ weight(4, 7)]

    graph = trace(program, ["n", 4], [2, 4])
    merged = subgraph_rewrite_pass([merge_matmuls(3)])(graph)
    assert sorted(op.outputs[0].shape[1] for op in merged.nodes if isinstance(op, MatmulOp)) == [3, 18]
    assert_same_results(graph, merged, tolerance=1e-5)
    assert subgraph_rewrite_pass([merge_matmuls(4)])(graph) is graph


def test_results_are_not_merged_if_one_feeds_another():
    graph = trace(lambda x, w: x @ ops.exp(x @ w), [4, 4], [4, 4])
    assert names(subgraph_rewrite_pass([merge_matmuls(2)])(graph)) == ["Matmul", "Exp", "Matmul"]


def test_results_are_not_merged_if_one_is_the_operand_of_another():
    graph = trace(lambda x, w: x @ (x @ w), [4, 4], [4, 4])
    assert subgraph_rewrite_pass([merge_matmuls(2)])(graph) is graph


def test_malformed_patterns():
    a, b = TensorPattern.tensors(2)
    with pytest.raises(HidetValueError, match="both constant and symbolic"):
        TensorPattern.tensor(is_const=True, is_symbolic=True)
    with pytest.raises(HidetTypeError, match="subclass of Operator"):
        op_pattern(ops.add, [a, b])
    with pytest.raises(HidetTypeError, match="must be a list of TensorPatterns"):
        op_pattern(AddOp, [a, 1])
    for outputs, message in ([a], "outputs of operator patterns"), ([], "outputs of"), ([-a, -b], "must be connected"):
        with pytest.raises(PluginError, match=f"rule 'test'.*{message}"):
            matches(trace(lambda x: -x, [2]), outputs)
