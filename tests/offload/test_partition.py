import numpy as np
import pytest

import hidet_ops as ops
from hidet_core import FlowGraph, PassContext, PluginError, TensorPattern, op_pattern, optimize, recording
from hidet_core.graph.external import declined_in
from hidet_offload import partition
from hidet_ops.activation import ReluOp
from hidet_ops.arithmetic import ExpOp
from hidet_ops.matmul import MatmulOp
from tests.support.graphs import assert_same_results, names, trace, weight
from tests.support.libraries import computing


def product(check=None, name="toy.product"):
    return name, op_pattern(MatmulOp, TensorPattern.tensors(2)), check, computing(np.matmul)


def product_relu(check=None):
    pattern = op_pattern(ReluOp, [op_pattern(MatmulOp, TensorPattern.tensors(2))])
    return "toy.product_relu", pattern, check, computing(lambda a, b: np.maximum(a @ b, 0))


def two_layers():
    first, second = weight(4, 5), weight(5, 3)
    return trace(lambda x: ops.exp(ops.relu(x @ first) @ second), ["n", 4])


def reasons(graph):
    return [(each.composite, each.reason) for each in declined_in(graph)]


def test_rows_are_matched_in_order(install):
    install(product_relu(), product())
    install(product(), product_relu(), name="backwards")
    graph = two_layers()
    assert names(partition(graph, ["toy"])) == ["toy.product_relu", "toy.product", "Exp"]
    assert names(partition(graph, ["backwards"])) == ["toy.product", "Relu", "toy.product", "Exp"]
    assert names(graph) == ["Matmul", "Relu", "Matmul", "Exp"]


def test_an_earlier_library_has_the_first_pick(install):
    install(product_relu())
    install(product(name="other.product"), name="other")
    result = partition(two_layers(), ["toy", "other"])
    assert [op.attrs.get("library") for op in result.nodes] == ["toy", "other", None]
    assert names(partition(two_layers(), ["other", "toy"])) == ["other.product", "Relu", "other.product", "Exp"]


def test_a_composite_means_what_its_operators_did_and_is_saved_whole(install, tmp_path):
    install(product_relu(), product())
    result = partition(graph := two_layers(), ["toy"])
    assert [op.name for op in result.nodes[0].operators] == ["Matmul", "Relu"]
    assert_same_results(graph, result, tolerance=1e-5)
    result.save(tmp_path / "graph.hidet")
    loaded = FlowGraph.load(tmp_path / "graph.hidet")
    assert names(loaded) == names(result)
    assert_same_results(graph, loaded, tolerance=1e-5)


@pytest.mark.parametrize("use", [lambda inner: inner, ops.exp], ids=["as an output", "by an operator"])
def test_a_match_whose_inner_value_is_used_elsewhere_is_left_alone(install, use):
    install(product_relu())
    result = partition(trace(lambda a, b: [ops.relu(inner := a @ b), use(inner)], [2, 3], [3, 4]), ["toy"])
    assert "Matmul" in names(result)
    assert reasons(result) == [("toy.product_relu", "one of its inner values is used elsewhere")]


def test_a_match_that_would_make_a_cycle_is_left_alone(install):
    x, w, other = TensorPattern.tensors(3)
    first = op_pattern(MatmulOp, [x, w])
    install(("toy.pair", [first, op_pattern(MatmulOp, [other, w])], None, computing(lambda x, w, y: (x @ w, y @ w))))
    apart = trace(lambda a, b, w: [a @ w, b @ w], [2, 3], [4, 3], [3, 3])
    result = partition(apart, ["toy"])
    assert names(result) == ["toy.pair"]
    a, b, w = (np.random.randn(*x.shape).astype(np.float32) for x in apart.inputs)
    for found, expected in zip(result.build()(a, b, w), [a @ w, b @ w], strict=True):
        np.testing.assert_allclose(found.numpy(), expected, atol=1e-5)

    chained = partition(trace(lambda a, w: ops.exp(a @ w) @ w, [2, 3], [3, 3]), ["toy"])
    assert names(chained) == ["Matmul", "Exp", "Matmul"]
    assert all("cycle" in reason for _, reason in reasons(chained)) and reasons(chained)


def test_a_fused_pattern_inherits_the_check_of_its_main_operator(install):
    install(product_relu(), product(lambda match: "too narrow" if match.outputs[0].shape[-1] == 5 else None))
    result = partition(two_layers(), ["toy"])
    assert names(result) == ["Matmul", "Relu", "toy.product", "Exp"]
    assert reasons(result) == [("toy.product_relu", "too narrow")]


def test_what_one_row_turns_down_is_open_to_the_next(install):
    seen = []
    install(product_relu(lambda match: seen.append(match) or False), product())
    graph = two_layers()
    assert names(partition(graph, ["toy"])) == ["toy.product", "Relu", "toy.product", "Exp"]
    (match,) = seen
    assert [op.name for op in match.operators] == ["Matmul", "Relu"] and match.main is match.operators[0]
    assert [x.signature() for x in match.inputs] == [x.signature() for x in graph.nodes[0].inputs]


def test_a_refusal_is_forgotten_once_another_row_takes_the_same_operators(install):
    install(product(lambda match: "too hard", "toy.fussy"), product())
    assert reasons(partition(two_layers(), ["toy"])) == []


def test_a_partitioned_graph_keeps_its_reasons_and_its_precision(install):
    install(product(lambda match: "too narrow" if match.outputs[0].shape[-1] == 5 else None))
    result = partition(two_layers(), ["toy"])
    assert reasons(optimize(result)) == [("toy.product", "too narrow")]
    with PassContext().set_precision("int8"), pytest.raises(ValueError, match="optimise first"):
        optimize(result)


def test_work_on_weights_and_empty_tensors_are_not_offered(install):
    install(product())
    a, b = weight(20, 20), weight(20, 20)
    with recording():
        result = partition(trace(lambda x, empty: [x + a @ b, empty @ b], [20], [0, 20]), ["toy"])
    assert not any(op.name.startswith("toy") for op in result.nodes)
    assert reasons(result) == [("toy.product", "one of its tensors is empty")]


def test_partitioning_loads_no_library(install):
    install(product(), load=lambda: 1 / 0)
    assert "toy.product" in names(partition(two_layers(), ["toy"]))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (product(lambda match: 1 / 0), "the check of toy.product.*ZeroDivisionError"),
        (product(lambda match: 7), "must return None or a reason, not 7"),
        (("toy.leaf", TensorPattern.tensor(), None, None), "'toy.leaf' has no valid pattern"),
        ((*product(), lambda match: [(0, 0), None, None]), "must order each operand's axes"),
        (("toy.exp", op_pattern(ExpOp, TensorPattern.tensors(1)), None, None, lambda match: []), "layout of toy.exp"),
    ],
)
def test_a_faulty_row_is_named(install, row, message):
    install(row)
    with pytest.raises(PluginError, match=message):
        partition(two_layers(), ["toy"])


def test_mistaken_requests(install):
    install(product())
    install(product(), name="elsewhere", backend="cuda")
    with pytest.raises(NotImplementedError, match=r"library 'tooy'.*did you mean 'toy'"):
        partition(two_layers(), ["tooy"])
    with pytest.raises(ValueError, match="elsewhere runs on cuda, and the graph is on cpu"):
        partition(two_layers(), ["elsewhere"])
    with pytest.raises(TypeError, match="list of names"):
        partition(two_layers(), [1])
    with pytest.raises(ValueError, match=r"two composites named 'toy\.product'"):
        install(product(), product())
