import importlib
import json
import pkgutil

import numpy as np
import pytest

import hidet
import hidet_core.ir.primitives
import hidet_lang
import hidet_ops
from hidet.graph.transforms.graph_patterns import MatchDict, OperatorPattern, SubgraphRewriteRule, TensorPattern
from hidet_ops.arithmetic import NegativeOp

MODULES = ["hidet", *(found.name for found in pkgutil.walk_packages(hidet.__path__, "hidet."))]


def test_importing_loads_no_framework_and_no_plugin_machinery(sandbox):
    done = sandbox.script("import hidet, json, sys; print(json.dumps(list(sys.modules)))")
    heavy = {"torch", "onnx", "cuda", "ml_dtypes", "tqdm", "importlib_metadata", "hidet_cpu", "hidet_lang.translate"}
    assert not heavy & set(json.loads(done.stdout))


def test_discovering_the_plugins_loads_no_framework(sandbox):
    done = sandbox.script("""
        import hidet, json, sys
        hidet.onnx.from_onnx, hidet.ones([2]) + 1
        print(json.dumps(list(sys.modules)))
    """)
    assert not {"torch", "onnx", "cuda"} & set(json.loads(done.stdout))


@pytest.mark.parametrize("name", MODULES)
def test_every_export_exists(name):
    module = importlib.import_module(name)
    for export in getattr(module, "__all__", ()):
        getattr(module, export)
        assert export in dir(module)


@pytest.mark.parametrize("first", ["hidet.ops.matmul", "hidet.graph.ops.matmul"])
def test_importing_an_operators_module_keeps_its_function(sandbox, first):
    sandbox.script(f"""
        from {first} import MatmulOp
        from hidet.graph.ops.arithmetic import AddOp, MultiplyOp, NegativeOp, PowOp, SubtractOp
        from hidet.graph.ops.transform import ConcatOp
        from hidet.graph.ops.utils import input_like
        from hidet.ops import matmul
        import hidet.graph.ops.matmul
        assert hidet.ops is hidet.graph.ops and hidet.ops.matmul is matmul
        assert hidet.ops.arithmetic.AddOp is AddOp and hidet.ops.utils.input_like is input_like
        assert type(matmul(hidet.symbol([2, 2]), hidet.symbol([2, 2])).op) is MatmulOp
    """)


def test_lazy_names_resolve_in_a_new_process(sandbox):
    sandbox.script("""
        import hidet
        assert hidet.script is hidet.lang.script
        assert hidet.onnx.from_onnx is hidet.graph.frontend.from_onnx is hidet.graph.frontend.onnx.from_onnx
        assert not hasattr(hidet, "no_such_name")
        from hidet.lang import attrs
        from hidet.lang.mapping import repeat, spatial
        from hidet.lang.types import f32
        from hidet.option import num_threads
    """)


def test_nothing_is_missing_from_what_is_handed_on():
    for name in hidet_ops.__all__:
        assert getattr(hidet.ops, name) is getattr(hidet_ops, name)
    for name in hidet_lang.__all__:
        assert getattr(hidet.lang, name) is getattr(hidet_lang, name)
    primitives = vars(hidet_core.ir.primitives).items()
    own = {name for name, f in primitives if getattr(f, "__module__", "").endswith(".primitives") and name[0] != "_"}
    assert set(hidet.ir.primitives.__all__) == own
    assert {error.__name__ for error in hidet.HidetError.__subclasses__()} <= set(hidet.__all__)


def test_the_short_path_through_the_public_names():
    x = hidet.symbol(["n", 3])
    graph = hidet.graph.optimize(hidet.trace_from(hidet.ops.relu(x @ hidet.ones([3, 2]) - 4)))
    compiled = graph.build()
    assert isinstance(compiled, hidet.runtime.CompiledGraph)
    np.testing.assert_array_equal(compiled(hidet.asarray([[1.0, 1, 1], [1, 2, 3]])).numpy(), [[0, 0], [2, 2]])


def test_a_rule_written_with_the_classes_of_graph_patterns():
    class Absolute(SubgraphRewriteRule):
        def __init__(self):
            super().__init__()
            self.x = TensorPattern.tensor()
            self.negative = OperatorPattern(NegativeOp, [self.x])

        def source(self):
            return self.negative.outputs

        def target(self, matched: MatchDict):
            assert isinstance(matched[self.negative], NegativeOp)
            return [hidet.ops.abs(matched[self.x])]

    rewrite = hidet.graph.transforms.subgraph_rewrite_pass(rewrite_rules=[Absolute()])
    assert rewrite(hidet.trace_from(-hidet.symbol([2])))(hidet.asarray([-1.0, 2.0])).tolist() == [1, 2]


def test_what_is_made_for_users_has_its_public_class():
    x = hidet.symbol([2])
    task = hidet.drivers.build_task((-x).op.task, target="cpu")
    assert isinstance(task, hidet.runtime.CompiledModule)
    assert isinstance(task["launch_0"], hidet.runtime.CompiledFunction)
    assert isinstance(hidet.graph.ops.utils.input_like(x, "x"), hidet.ir.compute.TensorNode)
    assert isinstance(hidet.script_module().ir_module(), hidet.lang.IRModule)
