import copy
import pickle
import platform

import numpy as np
import pytest
from attrs import evolve

import hidet
from hidet import Operator, Task, ops
from hidet.drivers import build_flow_graph, build_task
from hidet.lang import attrs, grid
from hidet.lang.types import f32, i32
from hidet.runtime import CompiledGraph, load_compiled_module, load_compiled_task
from hidet_core import compute, input_like, reduce, tensor_input
from hidet_core.runtime.plan import Alternative
from tests.support.tuning import oracle  # noqa: F401


class SumTask(Task):
    """The sums of rows. Each of its kernels adds one of `marks`, so that a result shows which ran."""

    def __init__(self, x, marks):
        self.marks = marks
        y = compute("y", x.shape[:1], lambda i: reduce(x.shape[1:], lambda j: x[i, j], "sum"))
        super().__init__("row_sum", [x], [y])

    def implement_cpu(self, working_dir):
        modules = list(map(self.module, self.marks))
        return NotImplemented if not modules else modules[0] if len(modules) == 1 else modules

    def module(self, mark):
        rows, length = self.inputs[0].shape
        with hidet.script_module() as module:

            @hidet.script
            def kernel(x: ~f32, y: f32[rows]):
                attrs.func_kind = "cpu_kernel"
                for i in grid(rows, attrs="p"):
                    y[i] = mark
                    for j in range(length):
                        y[i] += x[i * length + j]

        return module.ir_module()


class SumOp(Operator):
    def __init__(self, x, marks):
        super().__init__([x], {"marks": marks}, SumTask(input_like(x, "x"), marks))


X = hidet.asarray(np.arange(6, dtype=np.float32).reshape(2, 3))


def test_a_task_can_be_pickled_until_its_code_is_loaded():
    task = build_task(ops.negative(hidet.symbol_like(X)).op.task, "cpu")
    for each in pickle.loads(pickle.dumps(task)), task:
        assert each.run_async([X])[0].tolist() == (-X.numpy()).tolist()
    with pytest.raises(hidet.HidetTypeError, match=r"cannot be pickled.*save\(folder\)"):
        pickle.dumps(task)
    assert copy.copy(task["launch_0"]).name == "launch_0"


def test_a_tasks_own_kernel_runs_in_a_graph_with_nothing_fused_into_it():
    x = hidet.symbol(["n", 3])
    outputs = [2 * SumOp(-x, marks).outputs[0] for marks in [(100,), (200, 300), ()]]
    compiled = hidet.compile(hidet.trace_from(outputs))
    assert [y.tolist() for y in compiled(X)] == [[194, 176], [394, 376], [-6, -24]]
    assert [(k.name, k.provider) for k in compiled.kernels if "row_sum" in k.name] == [
        ("row_sum", "lang"),
        ("row_sum", "lang"),
        ("row_sum_multiply", "cpu"),
    ]
    assert SumOp(X, (100,)).outputs[0].tolist() == [103, 112]


def own_kernel(write):
    class Copy(Task):
        def implement_cpu(self, working_dir):
            with hidet.script_module() as module:
                write()
            return module.ir_module()

    x = tensor_input("x", "float32", [4])
    return Copy("copy", [x], [compute("y", [4], lambda i: x[i])])


def test_a_tasks_own_kernel_never_runs_in_place():
    def write():
        @hidet.script
        def launch(x: f32[4], y: f32[4]):
            for i in range(4):
                y[i] = 1.0
                y[i] += x[i]

    graph = hidet.trace_from(Operator([hidet.symbol([4])], {}, own_kernel(write)).outputs)
    x = hidet.full([4], 5.0)
    hidet.compile(graph, donate={"input_0": "output_0"})(x)
    assert x.tolist() == [6] * 4


def test_a_kernel_that_does_not_suit_its_task():
    def wrong_type():
        @hidet.script
        def launch(x: f32[4], y: i32[4]):
            pass

    def writes_input():
        @hidet.script
        def launch(x: f32[4], y: f32[4]):
            x[0] = 1.0

    for write, message in (wrong_type, r"needs a kernel that takes .* not `def launch"), (writes_input, "writes to x"):
        with pytest.raises(hidet.HidetError, match=message):
            build_task(own_kernel(write), "cpu")


def test_each_candidate_has_a_launch_and_a_wrong_one_is_never_picked():
    with pytest.warns(hidet.PluginWarning, match="candidate=1, is left out"):
        task = build_task(SumTask(tensor_input("x", "float32", [2, 3]), (0, 100)), "cpu")
    assert task(X).tolist() == [3, 12]
    assert set(task.functions) == {"launch_0", "launch_1", "get_input_shape", "get_output_shape"}
    for name, expected in ("launch_0", [3, 12]), ("launch_1", [103, 112]):
        task[name](X, y := hidet.zeros([2]))
        assert y.tolist() == expected


def test_a_call_picks_the_candidate_that_is_best_for_its_shapes(oracle, tmp_path):  # noqa: F811
    oracle.alone = oracle.in_place = lambda knobs, sizes: 1 if knobs.get("candidate", 0) == (sizes["n"] > 16) + 1 else 9
    build_task(SumTask(tensor_input("x", "float32", ["n", 3]), (10, 20, 30)), "cpu").save(tmp_path)
    task = load_compiled_task(tmp_path)
    assert [task(hidet.zeros([n, 3])).tolist()[0] for n in (16, 128)] == [20, 30]


def test_a_task_takes_scalars_and_open_sizes(tmp_path):
    x, by = tensor_input("x", "float32", ["n"]), tensor_input("by", "float32", [])
    outputs = compute("y", ["copies", "n"], lambda i, j: x[j] * by[()]), compute("same", ["n"], lambda i: x[i])
    build_task(Task("spread", [x, by], outputs), "cpu").save(tmp_path)
    task, given = load_compiled_task(tmp_path), hidet.asarray([1.0, 2.0])
    assert (task.task_dir, task.sizes, [spec.name for spec in task.inputs]) == (tmp_path, ["copies"], ["x", "by"])
    assert [y.tolist() for y in task(given, 3, 2)] == [[[3, 6], [3, 6]], [1, 2]]
    assert task.run_async([given, hidet.asarray(1.0), 0])[0].shape == (0, 2)
    assert (task.get_input_shape(0), task["get_output_shape"](0)) == (x.shape, outputs[0].shape)
    assert task.get_output_shape(0, given, 1.0, 7) == (7, 2)
    assert len(task.profile(given, 3.0, 2, repeat=3)) == 3
    for mistake, message in [
        (lambda: task(given, 3.0), "takes 3 arguments, not 2"),
        (lambda: task(given, 3.0, -1), "'copies' cannot be -1"),
        (lambda: task.get_output_shape(2), "has 2 outputs"),
        (lambda: load_compiled_module(tmp_path), "cannot read .*module.hidet"),
        (lambda: build_task(ops.relu(hidet.symbol([1])).op, "cpu"), "op.task"),
    ]:
        with pytest.raises(hidet.HidetError, match=message):
            mistake()


def test_tasks_that_a_graph_would_run_with_no_kernel():
    view = build_task(ops.reshape(hidet.symbol([2, 3]), [6]).op.task, "cpu")
    constant = build_task(Task("count", [], [compute("y", [3], lambda i: i)]), "cpu")
    assert (view(X).tolist(), constant().tolist()) == ([0, 1, 2, 3, 4, 5], [0, 1, 2])
    assert load_compiled_task(view.task_dir)(X).shape == (6,)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="builds for the levels of x86-64")
def test_a_task_for_another_machine_can_only_be_saved(tmp_path, monkeypatch):
    monkeypatch.setattr("hidet_cpu.architectures.host_features", frozenset)
    definition = ops.relu(hidet.symbol([2, 3])).op.task
    task = build_task(definition, "cpu", load=False, arch="x86-64-v2")
    task.save(tmp_path)
    for use in (
        lambda: task(X),
        lambda: load_compiled_task(tmp_path),
        lambda: build_task(definition, "cpu", arch="x86-64-v2"),
    ):
        with pytest.raises(hidet.UnsupportedError, match="built for x86-64-v2, and this machine lacks"):
            use()


@pytest.fixture(scope="module")
def layers():
    x, w = hidet.symbol(["batch", "rows", 8]), hidet.randn([8, 8])
    graph = hidet.trace_from(ops.softmax(ops.barrier(ops.reshape(x, [-1, 8])) @ w, -1))
    return build_flow_graph(graph), hidet.randn([2, 3, 8])


def run_step_by_step(graph, tasks, x):
    plan = graph.graph_execution
    buffers = {0: x} | dict(enumerate(graph.weights, 2))
    for step, task in zip(plan.steps, tasks, strict=True):
        sizes = {"batch": 2, "rows": 3}
        shapes = [[eval(str(size), sizes) for size in spec.shape] for spec in task.inputs]
        inputs = [buffers[i].reshape(shape) for i, shape in zip(step.buffers, shapes, strict=False)]
        outputs = task.run_async([*inputs, *(sizes[name] for name in task.sizes)])
        buffers |= dict(zip(step.buffers[len(inputs) :], outputs, strict=False))
    return buffers[1]


def test_a_graphs_tasks_add_up_to_the_graph(layers, tmp_path, monkeypatch):
    graph, x = layers
    graph.save(tmp_path / "graph")
    monkeypatch.setenv("PATH", "")
    assert len(graph.compiled_tasks) == graph.meta.num_kernels == 3
    assert all(task.shared_library is graph.graph_module.shared_library for task in graph.compiled_tasks)
    loaded = hidet.load_compiled_graph(tmp_path / "graph")
    for tasks in graph.compiled_tasks, [load_compiled_task(task.task_dir) for task in loaded.compiled_tasks]:
        assert run_step_by_step(graph, tasks, x).tolist() == graph(x).tolist()


def test_a_graphs_task_keeps_its_alternatives_and_its_table():
    x = hidet.symbol(["unused"]), hidet.symbol(["n", 3])
    graph = hidet.trace_from([SumOp(x[1], (mark,)).outputs[0] for mark in (100, 200)], list(x)).build()
    first, second = graph.kernels
    alternative = Alternative("lang", "handwritten", {}, second.kernel, first.buffers, second.sizes, exact=False)
    plan = evolve(
        graph.graph_execution, steps=(evolve(first, alternatives=(alternative,)), second), table={(8, 2): (1, 0)}
    )
    task = CompiledGraph([evolve(graph._variant, plan=plan)], graph.device, 1, "").compiled_tasks[0]
    assert (task(X).tolist(), task(hidet.zeros([1, 3])).tolist()) == ([203, 212], [100])
    task["launch_0"](X, y := hidet.zeros([2]))
    assert y.tolist() == [103, 112]


def test_a_graphs_module_writes_into_given_outputs(layers, tmp_path):
    graph, x = layers
    graph.graph_module.save(tmp_path)
    for module in graph.graph_module, load_compiled_module(tmp_path):
        module(x, y := hidet.zeros([6, 8]))
        assert y.tolist() == graph(x).tolist()
        with pytest.raises(hidet.HidetValueError, match="'output_0' has size 5"):
            module(x, hidet.zeros([5, 8]))
    assert (graph.meta.inputs, graph.meta.outputs) == (graph.inputs, graph.outputs)


def test_a_donated_output_is_no_parameter_of_the_module_and_shows_each_profiled_call():
    x = hidet.symbol([2])
    graph = hidet.compile(hidet.trace_from([x + 1, x.sum(0) * hidet.ones([16])]), donate={"input_0": "output_0"})
    given, total = hidet.ones([2]), hidet.zeros([16])
    graph.graph_module(given, total)
    assert (given.tolist(), total.tolist()) == ([2, 2], [2] * 16)
    assert len(graph.profile(given)) == 10
    assert given.tolist() == [23, 23]


def test_what_is_given_in_the_place_of_a_list_or_a_path_is_named():
    graph, x = hidet.compile(hidet.trace_from(hidet.symbol([4]) + hidet.randn([4]))), hidet.ones([1, 4])
    [task] = graph.compiled_tasks
    assert "launch_0" in task and "launch" not in task
    for mistake, message in [
        (lambda: graph.run_async(x), "run_async takes a list of tensors, not Tensor"),
        (lambda: graph.run_async({"input_0": x}), "not dict"),
        (lambda: task.run_async(x), "not Tensor"),
        (lambda: graph.set_weights(None), "set_weights takes a list of tensors, not NoneType"),
        (lambda: graph.set_weights([weight.numpy() for weight in graph.weights]), "with values, not ndarray$"),
        (lambda: graph.time_kernels({"input_0": x[0]}, 1.5), "whole number, not 1.5"),
        (lambda: graph.save("a\0b"), "NUL"),
        (lambda: hidet.load_compiled_graph("a\0b"), "NUL"),
    ]:
        with pytest.raises(hidet.HidetError, match=message):
            mistake()
