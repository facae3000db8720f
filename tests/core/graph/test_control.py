"""Branches, loops, host calls and sizes that data decides: in the CPU's interpreter, and piecewise in Python."""

import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hidet_ops as ops
from hidet.cli import main
from hidet_core import (
    FlowGraph,
    Guard,
    HidetIndexError,
    HidetMemoryError,
    HidetValueError,
    HostFunction,
    UnsupportedError,
    asarray,
    compile,
    load_compiled_graph,
    optimize,
    parameter,
    recording,
    symbol,
    trace_from,
)
from hidet_core.graph.scopes import everywhere
from hidet_core.ir import cast, primitives, symbols_in
from hidet_core.runtime import program
from hidet_core.runtime.host import HOST_FUNCTIONS
from hidet_ops import host_call
from tests.support.operators import randn
from tests.support.processes import interrupted_soon
from tests.support.registry import scratch_registry  # noqa: F401


def _without_interpreter(thing, name, *default):
    return None if name == "interpreter" else getattr(thing, name, *default)


@pytest.fixture(params=["native", "piecewise"])
def machine(request, monkeypatch):
    if request.param == "piecewise":  # as if the library had no interpreter
        monkeypatch.setattr("hidet_core.runtime.executor.getattr", _without_interpreter, raising=False)
    else:
        monkeypatch.delattr("hidet_core.runtime.executor.provided")


def _graph(fn, *types):
    inputs = [symbol(*each) for each in types]
    return trace_from(fn(*inputs), inputs)


def _run(compiled, *arrays):
    return [y.numpy() for y in compiled.run_async([np.asarray(x) for x in arrays])]


def _built(fn, *types, **options):
    return compile(_graph(fn, *types), **options)


def test_sizes_from_data_and_their_guards(machine):
    def fn(x, sizes, start):
        with recording(["fold"]):
            folded = x.reshape(ops.sizes_from(sizes))
        with recording(["fill"]):
            ones = ops.full([ops.size_from(start * start * start)], 1.0)
        return [ops.sum(folded, [1]), x[ops.size_from(start, signed=True) :], ones]

    compiled, x = _built(fn, (["n"],), ([2], "int32"), ([], "int64")), randn(6)
    for sizes, start in [([2, 3], 2), ([6, 1], 0), ([1, 6], 9)]:
        sums, tail, ones = _run(compiled, x, np.int32(sizes), start)
        np.testing.assert_allclose(sums, x.reshape(sizes).sum(1), 1e-5, 1e-5)
        np.testing.assert_array_equal(tail, x[start:])
        np.testing.assert_array_equal(ones, np.ones(start**3))
    for sizes, start, error, message in [
        ([4, 2], 1, HidetValueError, r"do not suit the node 'fold'.* = 4"),
        ([-2, -3], 1, HidetValueError, "cannot be negative, but in the node 'fold' it is -"),
        ([2, 3], 10**6, HidetMemoryError, "cannot allocate .* the node 'fill'"),
        ([2, 3], 2 * 10**6, HidetMemoryError, "cannot allocate .* the node 'fill'"),
    ]:
        with pytest.raises(error, match=message):
            _run(compiled, x, np.int32(sizes), start)


@pytest.mark.parametrize("place", ["graph", "branch", "loop", "traced again"])
def test_a_guard_is_checked_even_if_nothing_else_reads_its_dim(place):
    def checked(x, size):
        with recording(["expect"]):
            return ops.assume(x, [Guard(ops.size_from(size) == x.shape[0], "the size must be the length")]) * 2

    def fn(x, size):
        if place == "branch":
            return ops.cond(size >= 0, lambda: checked(x, size), lambda: x)
        return ops.loop(lambda i, y: checked(y, size), [x], 1) if place == "loop" else checked(x, size)

    def without_assume(graph):
        return graph.transform(lambda op, inputs: inputs if op.name == "Assume" else None)

    graph = everywhere(_graph(fn, (["n"],), ([], "int64")), without_assume)
    assert "Assume" not in str(graph)
    compiled = compile(graph.with_inputs([symbol([3]), symbol([], "int64")]) if place == "traced again" else graph)
    assert _run(compiled, np.float32([1, 2, 3]), 3)[0].tolist() == [2, 4, 6]
    with pytest.raises(HidetValueError, match="'expect': the size must be the length"):
        _run(compiled, np.float32([1, 2, 3]), 4)


def test_a_size_keeps_its_operator_apart_from_the_kernel_that_decides_it():
    def fn(x):
        total = ops.sum(x, [0])
        return total + ops.full([], ops.size_from(total), "int64")

    assert _run(_built(fn, ([5], "int64")), np.arange(5)) == [20]


def test_arithmetic_on_data_dependent_dims(machine):
    def sizes(n, real):
        halves = real(primitives.ceil(cast(n, "float32") * 0.3))
        return [halves, (n - 7) // 3 % 4, abs(n - 5), real(cast(n * 50, "int8")) + 128, primitives.min(n, 3)]

    def fn(x):
        return [ops.full([size], 0) for size in sizes(ops.size_from(x), lambda value: cast(value, "int64"))]

    compiled = _built(fn, ([], "int64"))
    for n in 0, 4, 10, 11:
        expected = [
            size if isinstance(size, int) else size.value
            for size in sizes(cast(n, "int64"), lambda x: cast(x, "int64"))
        ]
        assert [len(y) for y in _run(compiled, n)] == expected


def test_a_size_that_the_interpreter_has_no_instruction_for(machine):
    compiled = _built(lambda x: ops.full([cast(primitives.log2(ops.size_from(x)), "int64")], 0), ([], "int64"))
    assert _run(compiled, 33)[0].shape == (5,)


def test_branches_of_different_shapes_check_only_their_own_guards(machine):
    w = randn(4, 16)

    def fn(x, flag):
        outer = ops.tanh(x)
        return ops.cond(flag, lambda: [outer.reshape([2, 4]) @ asarray(w), x], lambda: [outer.unsqueeze(1), -x])

    compiled = _built(fn, (["n"],), ([], "bool"))
    x = randn(8)
    np.testing.assert_allclose(_run(compiled, x, True)[0], np.tanh(x).reshape(2, 4) @ w, 1e-5, 1e-5)
    column, negated = _run(compiled, x[:3], False)
    np.testing.assert_allclose(column, np.tanh(x[:3, None]), 1e-5)
    np.testing.assert_array_equal(negated, -x[:3])
    with pytest.raises(HidetValueError, match="do not suit"):
        _run(compiled, x[:3], True)


def _collatz(start, table):
    def step(index, n, path, visits):
        (following,) = ops.cond(ops.equal(n % 2, 0), lambda: n // 2, lambda: 3 * n + 1)
        with recording(["visit"]):
            visits = ops.scatter_points(visits, [n], ops.full([], 1, "int64"), 0, "sum")
        return [following > 1, following, ops.concat([path, n.unsqueeze(0)], 0), visits, n + ops.full([], index)]

    return ops.loop(step, [start, ops.full([0], 0), table], 1000, start > 1)


def _check_collatz(compiled, start):
    path = [start]
    while path[-1] > 1:
        path.append(path[-1] * 3 + 1 if path[-1] % 2 else path[-1] // 2)
    table = np.zeros(10_000, np.int64)
    last, grown, visits, rows = _run(compiled, start, table)
    assert (last, grown.tolist(), table.any()) == (1, path[:-1], False)
    assert rows.tolist() == [n + i for i, n in enumerate(path[:-1])]
    assert visits.nonzero()[0].tolist() == sorted(path[:-1])


_COLLATZ = _collatz, ([], "int64"), (["n"], "int64")


def test_a_while_loop_with_a_branch_a_growing_value_and_an_update_in_place(machine):
    compiled = _built(*_COLLATZ)
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda start: _check_collatz(compiled, start), [6, 27, 1, 7, 2, 27]))
    with pytest.raises(HidetIndexError, match="'visit'"):
        _run(compiled, 27, np.zeros(100, np.int64))
    _check_collatz(compiled, 3)
    (loop,) = [each for each in compiled.graph_execution.program.body if isinstance(each, program.While)]
    assert sum(isinstance(each, program.Swap) for each in loop.body) == 2  # and not the table


def test_a_program_is_saved_timed_and_traced_again(tmp_path):
    graph = _graph(*_COLLATZ)
    compile(graph).save(tmp_path / "model")
    loaded = load_compiled_graph(tmp_path / "model")
    _check_collatz(loaded, 27)
    feeds = {"input_0": np.array(6), "input_1": np.zeros(20, np.int64)}
    times = loaded.time_kernels(feeds, 1)
    assert len(times) == len(loaded.kernels) and max(times) > 0
    assert "body: graph(" in loaded.graph_string and "otherwise: graph(" in loaded.graph_string

    twice = _graph(lambda a, table: [*graph(a, table), graph(a + 1, table)[1]], *_COLLATZ[1:]).build()
    results = _run(twice, 3, np.zeros(20, np.int64))
    assert (results[1].tolist(), results[4].tolist()) == ([3, 10, 5, 16, 8, 4, 2], [4, 2])


def test_a_flow_graph_with_subgraphs_is_saved(tmp_path):
    optimize(_graph(*_COLLATZ)).save(tmp_path / "graph")
    _check_collatz(FlowGraph.load(tmp_path / "graph").build(), 27)


def test_the_commands_and_views_of_a_graph_with_a_data_dependent_output(tmp_path, capsys):
    compiled, path = _built(lambda x: ops.nonzero(x), ([9],)), str(tmp_path / "model.hidet")
    compiled.save(path)
    assert main(["inspect", path]) == main(["bench", path, "--seconds", "0", "--rounds", "1", "--top", "1"]) == 0
    assert "varies" in capsys.readouterr().out
    assert len(compiled.compiled_tasks) == len(compiled.kernels)
    with pytest.raises(UnsupportedError, match="the data decides the shape of 'output_0'"):
        compiled.graph_module  # noqa: B018


def test_the_views_of_a_loop_run():
    def fn(total, x, times):
        return [total + x, *ops.loop(lambda i, y: y * x, [x], times)]

    compiled = _built(fn, ([2],), ([2],), ([], "int64"), donate={"input_0": "output_0"})
    total, x, power = np.float32([1, 1]), np.float32([2, 3]), np.zeros(2, np.float32)
    compiled.graph_module(total, x, np.array(2), power)
    assert (total.tolist(), power.tolist()) == ([3, 4], [8, 27])
    [multiply] = [
        task for task, step in zip(compiled.compiled_tasks, compiled.kernels, strict=True) if "mul" in step.name
    ]
    assert multiply(x, power).tolist() == [16, 81]


def test_only_data_dependent_tensors_get_blocks_and_a_stretch_is_not_interrupted():
    def fn(x):
        noisy = ops.barrier(ops.barrier(x * 2) + ops.rand_like(x))
        return ops.sum(ops.barrier(ops.barrier(ops.nonzero(noisy) + 1) * 2), [0, 1])

    plan = _built(fn, (["n"],)).graph_execution
    kinds = [kind.__name__ for kind, _ in itertools.groupby(map(type, plan.program.body))]
    assert [kind for kind in kinds if kind != "Check"] == ["Let", "Launch", "Read", "Allocate", "Launch"]
    assert len(plan.program.blocks) < len(plan.slots)
    assert all(symbols_in(sizes) for sizes in plan.program.blocks.values())


def test_a_signal_handler_ends_an_endless_loop(machine):
    compiled = _built(lambda x, go: ops.loop(lambda i, y: [go, ops.tanh(y)], [x], None, go), ([4],), ([], "bool"))
    with interrupted_soon():
        _run(compiled, randn(4), True)
    assert _run(compiled, np.float32([1, 2, 3, 4]), False)[0].tolist() == [1, 2, 3, 4]


def test_weights_in_nested_loops_are_packed_once_and_can_be_bound():
    def fn(x, times):
        w = parameter("w", [16, 16]) * 0.25

        def outer(i, h):
            return ops.loop(lambda j, h: ops.tanh(h @ w) + x[i], [h], i + 1) * 2

        return ops.loop(outer, [x[0]], times)

    compiled = _built(fn, (["t", 2, 16],), ([], "int64"))
    assert [kernel.name for kernel in compiled.kernels if "pack" in kernel.name] == []
    assert any(kernel.provider == "cpu_schedules" and "tanh" in kernel.name for kernel in compiled.kernels)
    x, w = randn(3, 2, 16), randn(16, 16)
    h, rows = x[0], []
    for i in range(3):
        for _ in range(i + 1):
            h = np.tanh(h @ w * 0.25) + x[i]
        rows.append(h)
    bound = compiled.bind({"w": w})
    np.testing.assert_allclose(_run(bound, x, 3)[1], rows, 1e-4, 1e-4)
    assert _run(bound, x, -5)[1].shape == (0, 2, 16)
    with pytest.raises(HidetValueError, match="must lie within"):
        _run(bound, x, 4)


def test_rows_of_different_shapes_are_refused(machine):
    compiled = _built(
        lambda x: ops.loop(lambda i: ops.full([ops.size_from(x[i])], i), [], x.shape[0]), (["n"], "int64")
    )
    assert _run(compiled, [2, 2, 2])[0].tolist() == [[0, 0], [1, 1], [2, 2]]
    with pytest.raises(HidetValueError, match="must all have one shape"):
        _run(compiled, [2, 3])


def test_control_flow_on_values_computes_at_once():
    x = asarray([1.0, 2.0])
    assert ops.cond(ops.sum(x, [0]) > 2, lambda: x + 1, lambda: 1 / 0)[0].tolist() == [2, 3]
    assert ops.loop(lambda i, y: y * x, [x], 3)[0].tolist() == [1, 16]


def test_host_calls_run_once_each_and_in_order(machine, tmp_path, scratch_registry):  # noqa: F811
    log, kept = [], []

    def note(inputs, outputs, tag):
        log.append(tag)
        kept.append(inputs[0].numpy())
        outputs[0].numpy()[...] = inputs[0].numpy() + 1

    scratch_registry.add(HOST_FUNCTIONS, HostFunction("note", note))

    def fn(x):
        def call(y, tag):
            return host_call("note", [y], [(y.shape, y.dtype)], tag=tag)[0]

        first, (second,), third = call(x * 2, "a"), ops.loop(lambda i, y: call(y, "b"), [x], 2), call(x, "c")
        return [third, second + first]

    _built(fn, (["n"],)).save(tmp_path / "model")
    assert [y.tolist() for y in _run(load_compiled_graph(tmp_path / "model"), np.float32([1]))] == [[2], [6]]
    assert log == ["a", "b", "b", "c"]
    assert [x.tolist() for x in kept] == [[2], [1], [2], [1]]


def test_a_built_graph_keeps_no_hold_on_the_traced_one():
    w = asarray(randn(20))
    compiled, alive = _built(lambda x, w=w: ops.full([ops.size_from(ops.argmax(x * w, 0))], 0), ([20],)), weakref.ref(w)
    del w
    gc.collect()
    assert alive() is None and len(_run(compiled, randn(20))) == 1


def test_limits_and_mistakes():
    x, flag = symbol([2]), symbol([], "bool")

    def nested(depth):
        return ops.cond(flag, lambda: nested(depth - 1), lambda: x) if depth else x

    def growing(depth):
        return ops.loop(lambda i, y: ops.concat([y, growing(depth - 1)], 0), [x], 2)[0] if depth else x

    assert len(nested(16)) == 1
    for fn, error, message in [
        (lambda: nested(17), UnsupportedError, "nested more than 16 deep"),
        (lambda: growing(16), UnsupportedError, "more than 1024 traces"),
        (lambda: ops.cond(flag, lambda: x, lambda: x[0]), UnsupportedError, "one rank"),
        (lambda: ops.cond(x, lambda: x, lambda: x), TypeError, "one boolean"),
        (lambda: ops.loop(lambda i, y: y, [x]), HidetValueError, "never end"),
        (lambda: ops.loop(lambda i, y: y > 0, [x], 2), TypeError, "one dtype"),
        (lambda: ops.sizes_from(x), TypeError, "integers"),
    ]:
        with pytest.raises(error, match=message):
            fn()
