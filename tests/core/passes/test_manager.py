"""The order of passes and rules, the context in which they run, and its instruments."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import hidet_ops as ops
from hidet_core import (
    FlowGraph,
    GraphPass,
    GraphPassInstrument,
    HidetTypeError,
    HidetValueError,
    PassContext,
    PluginError,
    ResolveRule,
    SubgraphRewriteRule,
    TensorPattern,
    optimize,
    recording,
)
from hidet_core.passes.graph_pass import PASSES
from hidet_core.passes.resolve import register_resolve_rule
from hidet_core.passes.rewrite import (
    clear_registered_rewrite_rules,
    register_rewrite_rule,
    registered_rewrite_rules,
    subgraph_rewrite_pass,
)
from hidet_ops.arithmetic import NegativeOp, SubtractOp
from tests.support.graphs import Rewrite, names, trace, weight

pytestmark = pytest.mark.usefixtures("scratch_registry")

a = TensorPattern.tensor()


def negation():
    return trace(lambda x: -x, [2])


def negative_to(function, **settings):
    return Rewrite([-a], lambda m: function and [function(m[a])], **settings)


def resolver(function):
    class Resolver(ResolveRule):
        def resolve(self, op):
            return function and [function(*op.inputs)]

    return Resolver


def test_the_latest_rewrite_rule_goes_first_and_may_pass():
    rules = [register_rewrite_rule(negative_to(function)) for function in (ops.exp, ops.sin, None)]
    assert registered_rewrite_rules()[:3] == rules[::-1]
    assert names(optimize(negation())) == ["Sin"]
    assert names(subgraph_rewrite_pass()(negation())) == ["Sin"]
    assert names(subgraph_rewrite_pass(rules)(negation())) == ["Exp"]


def test_an_earlier_phase_goes_before_a_later_rule():
    register_rewrite_rule(negative_to(ops.exp, phase="recognize"))
    register_rewrite_rule(negative_to(ops.sin))
    assert names(optimize(negation())) == ["Exp"]


def test_rules_of_a_back_end_wait_for_the_build():
    register_rewrite_rule(negative_to(ops.exp, backend="cpu"))
    assert names(optimize(negation())) == names(subgraph_rewrite_pass()(negation())) == ["Negative"]


def test_registering_decorates_a_class_and_clearing_removes_all():
    @register_rewrite_rule
    class Decorated(SubgraphRewriteRule):
        pass

    assert (type(registered_rewrite_rules()[0]), registered_rewrite_rules()[0].name) == (Decorated, "Decorated")
    with pytest.raises(PluginError, match="Decorated does not define source"):
        optimize(negation())
    clear_registered_rewrite_rules()
    assert registered_rewrite_rules() == []


def test_registering_something_else():
    for wrong in (object(), int, negative_to(ops.exp, phase="early")):
        with pytest.raises(HidetTypeError, match="expected a SubgraphRewriteRule"):
            register_rewrite_rule(wrong)
    with pytest.raises(HidetTypeError, match="Operator subclass"):
        register_resolve_rule(ops.negative)(resolver(None))


def test_the_latest_resolve_rule_goes_first_and_its_result_is_resolved_in_turn():
    for function in (ops.exp, ops.sin, None):
        register_resolve_rule(NegativeOp)(resolver(function))
    register_resolve_rule(SubtractOp)(resolver(lambda x, y: x * -y))
    assert names(optimize(trace(lambda x, y: x - y, [2], [2]))) == ["Sin", "Multiply"]


def test_a_resolve_rule_reads_the_context():
    @register_resolve_rule(NegativeOp)
    class Configured(ResolveRule):
        def resolve(self, op):
            return [self.get_config("function", ops.exp)(*op.inputs)]

    assert names(optimize(negation())) == ["Exp"]
    with PassContext() as context:
        context.configs["function"] = ops.sin
        assert names(optimize(negation())) == ["Sin"]


def test_a_resolve_rule_that_returns_its_own_kind_is_stopped():
    register_resolve_rule(NegativeOp)(resolver(ops.negative))
    with pytest.raises(PluginError, match=r"does not terminate.*'Resolver'"):
        optimize(negation())


def test_a_pass_only_records_its_work_on_weights():
    w = weight(2)
    result = GraphPass("scale", lambda graph, context: graph.with_outputs([graph.outputs[0] * ops.exp(w)]))(negation())
    assert [op.name for op in result.nodes] == ["Negative", "Exp", "Multiply"]


@pytest.mark.parametrize("run", [lambda g, c: None, lambda g, c: g.with_outputs([g.outputs[0].astype("int8")])])
def test_a_pass_must_keep_the_signature(scratch_registry, run):
    scratch_registry.add(PASSES, GraphPass("broken", run))
    with pytest.raises(PluginError, match="the pass 'broken'"):
        optimize(negation())


def test_optimize_records_its_settings_on_a_new_graph():
    graph = negation()
    with PassContext().set_precision("float32").set_verbose():
        result = optimize(graph)
    assert (result.configs, graph.configs) == ({"precision": "float32"}, {})
    assert optimize(FlowGraph([])).nodes == []
    with pytest.raises(HidetTypeError, match="see trace_from"):
        optimize(graph.outputs[0])
    with pytest.raises(HidetValueError, match="unknown precision 'half'"):
        PassContext().set_precision("half")


def test_contexts_nest_and_unwind():
    default = PassContext.current()
    with PassContext() as outer:
        with pytest.raises(KeyError), PassContext() as inner:
            assert PassContext.current() is inner
            raise KeyError
        assert PassContext.current() is outer
    assert PassContext.current() is default


def test_other_threads_and_tasks_keep_their_own_context():
    default = PassContext.current()

    async def task():
        with PassContext() as own:
            await asyncio.sleep(0)
            return PassContext.current() is own

    async def interleaved():
        return await asyncio.gather(task(), task())

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with PassContext():
            assert pool.submit(PassContext.current).result() is default
    assert asyncio.run(interleaved()) == [True, True]


def test_instruments_see_every_pass_in_order():
    events = []

    class Log(GraphPassInstrument):
        def before_all_passes(self, graph):
            events.append(("start", names(graph)))

        def before_pass(self, pass_name, graph):
            events.append((pass_name, names(graph)))

        after_pass = before_pass

        def after_all_passes(self, graph):
            events.append(("end", names(graph)))

    register_rewrite_rule(negative_to(ops.exp))
    with PassContext() as context:
        context.instruments.append(Log())
        optimize(negation())
    assert (events[0], events[-1]) == (("start", ["Negative"]), ("end", ["Exp"]))
    steps = list(zip(events[1:-1:2], events[2:-1:2], strict=True))
    assert all(before[0] == after[0] for before, after in steps)
    assert [before[0] for before, after in steps if before != after] == ["simplify.rewrite"]


def test_saving_profiling_and_verbose(tmp_path, capsys):
    register_rewrite_rule(negative_to(ops.exp, name="mine"))
    with recording(["flip"]):
        graph = negation()
    with (
        PassContext().save_graph_instrument(tmp_path / "graphs").profile_pass_instrument(tmp_path / "log").set_verbose()
    ):
        result = optimize(graph)
    saved = [path.read_text() for path in sorted((tmp_path / "graphs").iterdir())]
    assert (saved[0], saved[-1]) == (f"{graph}\n", f"{result}\n")
    assert len((tmp_path / "log").read_text().splitlines()) == len(saved) - 1
    assert capsys.readouterr().out == "the rewrite rule 'mine' of (direct call) rewrote the node 'flip'\n"
    with PassContext().profile_pass_instrument():
        optimize(graph)
    assert "simplify.rewrite" in capsys.readouterr().out
