import hidet
from hidet_core import FlowGraph, TensorPattern, op_pattern, saved_name
from hidet_offload import CompositeOp, partition
from hidet_ops.arithmetic import ExpOp
from tests.support.graphs import trace
from tests.support.libraries import computing
from tests.support.processes import ROOT, Sandbox


def test_a_partitioned_graph_is_saved_under_the_name_of_version_1(install, tmp_path):
    install(("toy.exp", op_pattern(ExpOp, TensorPattern.tensors(1)), None, computing(lambda x: x + 1)))
    partition(trace(hidet.ops.exp, [2]), ["toy"]).save(tmp_path / "graph")
    assert saved_name(CompositeOp) == "core:CompositeOp"
    assert FlowGraph.load(tmp_path / "graph").build()(hidet.asarray([1.0, 2.0])).tolist() == [2, 3]


def test_switched_off_it_partitions_nothing_and_saved_library_steps_still_run(tmp_path):
    sandbox = Sandbox(tmp_path)
    sandbox.install("example_library", (ROOT / "examples/plugins/library/example_library.py").read_text())
    graph = "import hidet, pytest; x = hidet.symbol([2, 2]); graph = hidet.trace_from(x @ x)\n"
    sandbox.script(graph + "hidet.compile(graph, libraries=['example_library']).save('model')")
    checks = """
loaded = hidet.load_compiled_graph("model")
assert loaded.kernels[0].name == "example_library.sgemm"
for compiled in loaded, hidet.compile(graph):
    assert compiled(hidet.ones([2, 2])).tolist() == [[2, 2], [2, 2]]
for function in hidet.compile, hidet.graph.partition:
    with pytest.raises(hidet.HidetError, match="no enabled plugin offloads to libraries; the plugin 'offload' is disa"):
        function(graph, libraries=["example_library"])
"""
    assert sandbox.script(graph + checks, HIDET_DISABLE_PLUGINS="offload").stderr == ""
