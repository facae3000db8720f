"""Graphs with free sizes: the table that the build fills, and the choices that runs add to it."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hidet_ops as ops
from hidet_core import HidetIndexError, HidetValueError, compile, load_compiled_graph, symbol, trace_from
from hidet_core.runtime.executor import Executor
from tests.support.archives import edit_manifest
from tests.support.tuning import SLOW, double

EXACT, INEXACT = {"spin": 1, "scratch": True}, {"spin": 0, "factor": 2.5}


@pytest.fixture
def dry_runs(monkeypatch):
    """The choices that benchmarks at run time have tried. By its clock, any alternative beats the default."""
    tried, real = [], Executor.dry_run

    def dry_run(self, inputs, threads, choices):
        tried.append(choices)
        return real(self, inputs, threads, choices)[0], [1e-6 if choice else 1e-3 for choice in choices]

    monkeypatch.setattr(Executor, "dry_run", dry_run)
    return tried


@pytest.fixture
def tuned(offer, oracle):
    """INEXACT wins at 128 elements, EXACT at 16 and the default at 1. The factor shows in a result that INEXACT ran."""
    offer(EXACT, INEXACT)
    best = {128: INEXACT, 16: EXACT, 1: {}}
    oracle.in_place = lambda knobs, sizes: 1 if knobs == best[sizes["n"]] else SLOW
    return lambda **options: compile(trace_from(double(symbol(["n"]))), space=1, **options)


def factor(compiled, size):
    (value,) = set(compiled(np.ones(size, np.float32)).tolist())
    return value


def test_each_bucket_has_its_own_choice(tuned, dry_runs, tmp_path):
    tuned().save(tmp_path / "model.hidet")
    compiled = load_compiled_graph(tmp_path / "model.hidet")
    plan = compiled.graph_execution
    chosen = {bucket: plan.choose(choices).steps[0].knobs for bucket, choices in plan.table.items()}
    assert chosen == {(128,): INEXACT, (16,): EXACT, (1,): {}} and compiled.kernels[0].knobs == INEXACT
    assert [factor(compiled, size) for size in (65, 128, 9, 16, 1)] == [2.5, 2.5, 2, 2, 2] and not dry_runs


def test_a_new_bucket_is_benchmarked_once_among_exact_alternatives_and_saved_on_request(tuned, dry_runs, tmp_path):
    compiled = tuned()
    assert factor(compiled, 200) == 2
    plan, count = compiled.graph_execution, len(dry_runs)
    assert [plan.choose(choices).steps[0].knobs for choices in sorted(set(dry_runs))] == [{}, EXACT]
    assert factor(compiled, 256) == 2 and len(dry_runs) == count
    for flag in False, True:
        compiled.save(tmp_path / "model.hidet", flag)
        table = load_compiled_graph(tmp_path / "model.hidet").graph_execution.table
        assert table == plan.table | ({(256,): max(dry_runs)} if flag else {})


def test_an_alternative_that_proves_inexact_at_a_new_size_is_not_used(offer, oracle, dry_runs):
    offer({"spin": 0, "step": 2})  # the oracle takes it for exact
    compiled = compile(trace_from(double(symbol(["n"]))), space=1, typical_sizes={"n": 16})
    x = np.random.randn(33).astype(np.float32)
    real = Executor.dry_run

    def dry_run(self, inputs, threads, choices):
        outputs, seconds = real(self, inputs, threads, choices)
        if any(choices):
            outputs[0].numpy()[-1] = np.nan  # what it leaves unwritten might by chance be right
        return outputs, seconds

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Executor, "dry_run", dry_run)
        assert compiled(x).tolist() == (2 * x).tolist()
    assert (1,) in dry_runs and compiled._variant.learned == {(64,): (0,)}


def test_a_benchmark_leaves_a_donated_input_to_the_call(tuned, dry_runs):
    compiled, x = tuned(donate={"input_0": "output_0"}), np.ones(40, np.float32)
    compiled(x)
    assert dry_runs and x.tolist() == [2] * 40


def test_other_threads_do_not_wait_for_a_benchmark(tuned, dry_runs, monkeypatch):
    compiled, timing, finish, real = tuned(), threading.Event(), threading.Event(), Executor.dry_run

    def held(*arguments):
        timing.set()
        assert finish.wait(60)
        return real(*arguments)

    monkeypatch.setattr(Executor, "dry_run", held)
    with ThreadPoolExecutor(1) as other:
        first = other.submit(factor, compiled, 40)
        assert timing.wait(60)
        assert [factor(compiled, size) for size in (40, 300, 128)] == [2, 2, 2.5] and not dry_runs
        finish.set()
    assert first.result() == factor(compiled, 300) == 2
    assert set(compiled._variant.learned) == {(64,), (512,)}


def test_a_child_forked_during_a_benchmark_runs_its_own(tuned, dry_runs, monkeypatch):
    compiled, timing, finish, real = tuned(), threading.Event(), threading.Event(), Executor.dry_run
    parent = os.getpid()

    def held(*arguments):
        if os.getpid() == parent:
            timing.set()
            assert finish.wait(60)
        return real(*arguments)

    monkeypatch.setattr(Executor, "dry_run", held)
    with ThreadPoolExecutor(1) as other:
        other.submit(factor, compiled, 40)
        assert timing.wait(60)
        if (child := os.fork()) == 0:
            try:
                os._exit(int(factor(compiled, 300) != 2 or set(compiled._variant.learned) != {(512,)}))
            finally:
                os._exit(2)
        finish.set()
    assert os.waitpid(child, 0)[1] == 0


def test_a_call_that_fails_settles_nothing(offer, oracle, dry_runs):
    offer(EXACT)
    x, ids = symbol(["n"]), symbol([2], "int64")
    compiled = compile(trace_from(ops.take(double(x), ids), [x, ids]), space=1, typical_sizes={"n": 16})
    with pytest.raises(HidetIndexError):
        compiled(np.ones(40, np.float32), np.array([0, 40]))
    assert not compiled._variant.learned
    assert compiled(np.ones(40, np.float32), np.array([0, 39])).tolist() == [2, 2]
    assert compiled._variant.learned == {(64,): (1, 0)}


def test_a_table_that_names_no_alternative_is_damage(tuned, tmp_path):
    tuned().save(path := tmp_path / "model.hidet")
    edit_manifest(path, lambda manifest: manifest["content"]["variants"][0]["plan"]["dispatch"][0].update(choices=[9]))
    with pytest.raises(HidetValueError, match="chooses an alternative that is not there"):
        load_compiled_graph(path)
