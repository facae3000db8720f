"""What is tried, in what order, and what is kept. An oracle stands in for the worker and for the clock."""

import io
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import numpy as np
import pytest
from attrs import evolve

import hidet_ops as ops
from hidet_core import (
    BuildError,
    HidetValueError,
    PassContext,
    PluginError,
    PluginWarning,
    UnsupportedError,
    compile,
    load_compiled_graph,
    optimize,
    option,
    symbol,
    trace_from,
)
from hidet_cpu.backend import CpuBackend
from tests.support.tuning import SLOW, double, doubling, knobs_of


def two_kernels():
    small, large = symbol([7]), symbol([700])
    return trace_from([double(small), double(large)], [small, large])


def test_space_2_includes_space_1_and_equal_code_is_tried_once(offer, oracle):
    offer({"spin": 2}, {"spin": 2, "step": 1}, {"spin": SLOW}, large=[{"spin": 1}])
    assert knobs_of(doubling().build()) == [{}] and not oracle.trials
    option.search_space(2)
    assert knobs_of(compile(doubling())) == knobs_of(doubling().build(space=None)) == [{"spin": 1}]
    assert oracle.timed() == [({"spin": 2}, (7,)), ({"spin": 1}, (7,))]
    assert knobs_of(compile(doubling(), space=1)) == [{"spin": 2}]


def test_other_schedules_join_if_they_accept_the_prologue(offer, oracle):
    offer({"spin": 1}, name="stranger", default={"spin": 5}, prologues=lambda task: [0])
    offer({"spin": 0}, name="needs addresses")
    offer({"spin": 0}, name="declines", prologues=lambda task: [0], applies=lambda task, target: False)
    offer({"spin": 2}, name="default", prologues=lambda task: [0])
    compiled = trace_from(double(-symbol([7]))).build(space=1)
    assert [(kernel.schedule, kernel.knobs) for kernel in compiled.kernels] == [("stranger", {"spin": 1})]
    assert [knobs for knobs, _ in oracle.timed()] == [{}, {"spin": 2}, {"spin": 1}]
    assert compiled(np.ones(7, np.float32)).tolist() == [-2] * 7


@pytest.mark.parametrize(("seconds", "kept"), [({1: 9, 2: 8}, {"spin": 2}), ({1: 12, 2: 9.9}, {})])
def test_the_time_in_place_decides(offer, oracle, seconds, kept):
    offer({"spin": 1}, {"spin": 2})
    oracle.in_place = lambda knobs, sizes: seconds.get(knobs.get("spin"), 10)
    assert knobs_of(doubling().build(space=1)) == [kept]


def test_a_shortlisted_candidate_that_crashes_in_place_costs_only_itself(offer, oracle):
    offer({"spin": 1}, {"spin": 2})
    oracle.in_place = lambda knobs, sizes: 2 - 1 / (knobs.get("spin", SLOW) - 1)
    with pytest.warns(PluginWarning, match="spin=1.* it crashes, in the whole graph"):
        assert knobs_of(doubling().build(space=1)) == [{"spin": 2}]


def test_a_candidate_that_does_not_compile_costs_only_itself(offer, oracle, monkeypatch):
    offer({"spin": 4321}, {"spin": 2})
    real = CpuBackend.generate

    def generate(*arguments):
        kernel = real(*arguments)
        return evolve(kernel, code=evolve(kernel.code, text=kernel.code.text.replace("4321", "undeclared")))

    monkeypatch.setattr(CpuBackend, "generate", generate)
    with pytest.warns(PluginWarning, match="spin=4321.* does not compile: .*undeclared"):
        assert knobs_of(doubling().build(space=1)) == [{"spin": 2}]


def test_the_budget_goes_to_the_heaviest_kernel_and_a_larger_one_carries_on(offer, oracle):
    offer({"spin": 2}, {"spin": 1})
    option.tuning_budget(2.5)
    assert knobs_of(two_kernels().build(space=1)) == [{}, {"spin": 1}]
    assert [shape for _, shape in oracle.timed()] == [(700,)] * 2
    oracle.trials.clear()
    assert knobs_of(two_kernels().build(space=1)) == [{}, {"spin": 1}] and not oracle.trials
    option.tuning_budget(None)
    assert knobs_of(two_kernels().build(space=1)) == [{"spin": 1}] * 2
    assert [shape for _, shape in oracle.timed()] == [(7,)] * 2


def test_space_1_leaves_a_kernel_within_a_minute(offer, oracle):
    offer(*({"spin": spin} for spin in range(8)))
    oracle.cost = 10
    two_kernels().build(space=1)
    shapes = [shape for _, shape in oracle.timed()]
    assert 0 < shapes.count((700,)) * oracle.cost < 60 and shapes.count((7,)) == shapes.count((700,))


def test_an_interrupted_search_loses_nothing(offer, oracle):
    offer({"spin": 2}, {"spin": 1})
    usual = oracle.alone

    def interrupt(knobs, sizes):
        if knobs == {"spin": 1}:
            raise KeyboardInterrupt
        return usual(knobs, sizes)

    oracle.alone = interrupt
    with pytest.raises(KeyboardInterrupt):
        doubling().build(space=1)
    oracle.alone = usual
    assert knobs_of(doubling().build(space=1)) == [{"spin": 1}]
    assert [knobs for knobs, _ in oracle.timed()] == [{"spin": 2}, {"spin": 1}]


@pytest.mark.parametrize(
    "damage", [lambda text: text[:90], lambda text: "[]", lambda text: text.replace('"seconds": 3', '"seconds": 4')]
)
def test_a_damaged_record_is_a_miss(offer, oracle, tmp_path, damage):
    offer({"spin": 2})
    doubling().build(space=1)
    (record,) = (path for path in tmp_path.glob("tuning/*.json") if "spin=2" in path.read_text())
    whole = record.read_text()
    assert json.loads(whole)["version"] == 1
    record.write_text(damage(whole))
    doubling().build(space=1)
    assert len(oracle.timed()) == 2 and record.read_text() == whole


def test_records_hold_for_one_machine_thread_count_and_size(offer, oracle, monkeypatch):
    offer({"spin": 2})
    for threads in 1, 2, 1:
        option.num_threads(threads)
        doubling().build(space=1)
    doubling(700).build(space=1)
    monkeypatch.setattr(CpuBackend, "processor", lambda self, target: "another")
    doubling().build(space=1)
    assert len(oracle.timed()) == 4


def test_builds_at_once_measure_each_thing_once(offer, oracle):
    offer({"spin": 2}, {"spin": 1})
    with ThreadPoolExecutor(3) as builders:
        builds = [builders.submit(copy_context().run, doubling().build, space=1) for _ in range(3)]
    assert [knobs_of(build.result()) for build in builds] == [[{"spin": 1}]] * 3
    assert [kind for kind, *_ in oracle.trials] == ["time", "time", "select"]


def test_records_that_cannot_be_kept_are_an_error(offer, oracle, tmp_path):
    offer({"spin": 2})
    (tmp_path / "tuning").touch()
    with pytest.raises(BuildError, match="cannot keep tuning records"):
        doubling().build(space=1)


def test_tuned_choices_are_saved(offer, oracle, tmp_path):
    offer({"spin": 0, "scratch": True})
    compiled = trace_from(ops.softmax(double(symbol([700])), 0)).build(space=1)
    compiled.save(tmp_path / "model.hidet")
    loaded = load_compiled_graph(tmp_path / "model.hidet")
    assert knobs_of(loaded) == [{"spin": 0, "scratch": True}, {}]
    x = np.random.randn(700).astype(np.float32)
    np.testing.assert_allclose(loaded(x).numpy(), np.exp(2 * x) / np.exp(2 * x).sum(), 1e-5)


def test_progress_shows_the_time_left(offer, oracle, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr("hidet_core.build.progress._DELAY_SECONDS", 0)
    offer({"spin": 2}, {"spin": 1})
    doubling().build(space=1)
    assert "0/2 [00:00<" in stream.getvalue().partition("tuning")[2]


def test_what_cannot_take_effect_raises(offer, oracle, monkeypatch):
    with PassContext().set_parallel_k(search=True):
        graph = optimize(doubling())
    with pytest.raises(HidetValueError, match=r"search=True.*pass space=1 or 2"):
        graph.build()
    assert knobs_of(graph.build(space=1)) == [{}]
    offer({"tile": (4, 4)})
    with pytest.raises(PluginError, match=r"offers the candidate \{'tile': \(4, 4\)\}"):
        graph.build(space=1)
    monkeypatch.setattr(CpuBackend, "can_run", lambda self, target: False)
    with pytest.raises(UnsupportedError, match="this machine cannot run generic"):
        compile(doubling(), arch="generic", space=1)
