"""The tuner on a pool of several devices, whose workers are stand-ins in this process."""

import inspect
import pickle
import tempfile
import threading
import time
from contextlib import closing

import numpy as np
import pytest
from attrs import evolve

from hidet.cli import main
from hidet_core import (
    HOST,
    BuildError,
    PluginError,
    PluginWarning,
    compile,
    load_compiled_graph,
    option,
)
from hidet_cpu.backend import CpuBackend
from hidet_dask import remote
from hidet_dask.pool import RemotePool, Workers
from hidet_tuning import Executor, records
from hidet_tuning.executors import EXECUTORS
from hidet_tuning.trial import Trial
from tests.support.marks import sampled
from tests.support.tuning import doubling, knobs_of


class Pretended(Workers):
    """`infos` says how each worker differs from this process. `before(name, job)` sees each call."""

    def __init__(self):
        self.infos, self.calls, self.before = {}, [], lambda name, job: None

    def names(self):
        return list(self.infos)

    def call(self, name, function):
        job = function.func.__name__
        self.before(name, job)
        self.calls.append((name, job))
        if job == "describe":
            return evolve(function(), **{"device": name, "processor": HERE} | self.infos[name])
        return pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(function))()))

    def did(self, job):
        return {name for name, done in self.calls if done == job}


HERE = CpuBackend().processor(None)


@pytest.fixture
def workers(offer, oracle, scratch_registry):
    workers = Pretended()
    scratch_registry.add(EXECUTORS, Executor("pretended", lambda _, *rest: closing(RemotePool(workers, *rest))))
    option.executor("pretended")
    return workers


def use_cache(monkeypatch, folder):
    monkeypatch.setattr(records, "_folder", lambda: folder)


def test_every_device_compiles_and_measures_at_once(offer, oracle, workers):
    workers.infos = {"a": {}, "b": {}, "b again": {"device": "b"}}
    offer({"spin": 2}, {"spin": 1})
    meetings = {job: threading.Barrier(2, timeout=300) for job in ("build", "measure")}

    def meet(name, job):
        if job in meetings and (name, job) not in workers.calls:
            meetings[job].wait()

    workers.before = meet
    compiled = compile(doubling("n"), space=1, typical_sizes={"n": 7})
    assert knobs_of(compiled) == [{"spin": 1}] and compiled(np.ones(3, np.float32)).tolist() == [2] * 3
    assert workers.did("build") == workers.did("measure") == workers.did("release") == {"a", "b"}
    assert len(oracle.timed()) == 2 and not remote._sessions


@pytest.mark.parametrize(
    ("difference", "reason"),
    [
        ({"processor": "Z80"}, "its processor is Z80"),
        ({"processor": None}, "it cannot run"),
        ({"version": "0.0"}, "it has hidet-core 0.0"),
        ({"compiler": "tcc"}, "its setting cc is 'tcc'"),
        ({"cores": 0}, "its usable cores are 0"),
    ],
)
def test_a_worker_that_would_measure_something_else_gets_no_work(offer, workers, difference, reason):
    offer({"spin": 2})
    workers.infos = {"odd": difference}
    with pytest.raises(BuildError, match=f"no worker that can tune .*odd: .*{reason}"):
        doubling().build(space=1)
    workers.infos["good"] = {}
    assert knobs_of(doubling().build(space=1)) == [{"spin": 2}]
    assert workers.did("build") == workers.did("measure") == {"good"}


def test_a_named_arch_is_tuned_on_the_commonest_processor(offer, workers, monkeypatch, tmp_path):
    def can_run(self, target):
        """Only the workers can."""
        return any(frame.function == "call" for frame in inspect.stack(0))

    monkeypatch.setattr(CpuBackend, "can_run", can_run)
    offer({"spin": 2})
    workers.infos = {"here": {}, "a": {"processor": "Z80"}, "b": {"processor": "Z80"}}
    compile(doubling(), arch="generic", space=1).save(tmp_path / "model")
    assert knobs_of(load_compiled_graph(tmp_path / "model")) == [{"spin": 2}]
    assert "here" not in workers.did("measure")
    assert {document["key"]["processor"] for document in records.all_documents()} == {"Z80"}


@pytest.mark.parametrize("job", sampled(["build", "measure"], "measure"))
def test_a_lost_worker_costs_nothing_and_two_cost_one_candidate_for_one_build(offer, workers, job):
    offer({"spin": 1}, {"spin": 2})
    workers.infos = {"a": {}}

    def losing(times):
        def lose(name, asked):
            if asked == job and next(left, None) is not None:
                workers.infos = {name + "'": {}}
                raise ConnectionError

        left = iter(range(times))
        return lose

    workers.before = losing(1)
    assert knobs_of(doubling().build(space=1)) == [{"spin": 1}]
    workers.before = losing(2 if job == "measure" else 4)  # its batch is compiled first, and then it alone
    with pytest.warns(PluginWarning, match="spin=1.* were lost over it"):
        assert knobs_of(doubling(8).build(space=1)) == [{"spin": 2}]
    assert knobs_of(doubling(8).build(space=1)) == [{"spin": 1}]


def test_a_worker_lets_go_of_a_build_that_has_vanished(oracle, monkeypatch, tmp_path):
    monkeypatch.setattr(remote, "_ABANDONED_SECONDS", 0.01)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    trial = Trial(kind="compare", files=["/far/0", "/far/1"], sizes={}, threads=1)
    assert remote.measure(CpuBackend().target(None), HOST, "token", trial, {"/far/0": b"only one of the two"}) is None
    deadline = time.monotonic() + 60
    while list(tmp_path.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not list(tmp_path.iterdir()) and not remote._sessions


def test_a_broken_executor_is_named_and_blames_no_candidate(offer, workers):
    offer({"spin": 1})
    workers.infos, workers.before = {"a": {}, "b": {}}, lambda name, job: job == "build" and 1 / 0
    with pytest.raises(PluginError, match="the executor 'pretended' raised ZeroDivisionError"):
        doubling().build(space=1)
    assert not records.all_documents()


def test_merged_records_repeat_a_search_with_a_budget(offer, oracle, workers, tmp_path, monkeypatch, capsys):
    workers.infos = {"a": {}, "b": {}, "c": {}}
    offer(*({"spin": spin} for spin in range(12, 0, -1)))
    option.tuning_budget(5)
    first = knobs_of(doubling().build(space=1))
    assert 4 <= len(oracle.timed()) < 12
    assert main(["tuning", "export", team := str(tmp_path / "team")]) == 0
    count = len(oracle.trials)

    # Another machine has a result of its own, which would lead its search elsewhere.
    use_cache(monkeypatch, tmp_path / "elsewhere")
    option.executor("local")
    option.tuning_budget(1)
    oracle.alone = lambda knobs, sizes: 5 if knobs else 1
    assert knobs_of(doubling().build(space=1)) == [{}]
    assert main(["tuning", "merge", team, team]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"wrote {count} records to {team}",
        f"merged {2 * count} records: {count - 1} new, 1 replaced, {count} known",
    ]
    oracle.trials.clear()
    option.tuning_budget(5)
    for executor in "local", "pretended":
        option.executor(executor)
        assert knobs_of(doubling().build(space=1)) == first and not oracle.trials
