"""The tuner on an executor with several devices, whose workers are stand-ins; and exchanging records."""

import pickle
import re
import tempfile
import threading
import time
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
from attrs import evolve

from hidet.cli import main
from hidet_core import (
    BuildError,
    HidetValueError,
    PluginError,
    PluginWarning,
    UnsupportedError,
    compile,
    load_compiled_graph,
    option,
    symbol,
    trace_from,
)
from hidet_cpu.backend import CpuBackend
from hidet_tuning import Executor, Workers, records
from hidet_tuning import kernel_search as shortlist
from hidet_tuning import worker as station
from hidet_tuning.executors import EXECUTORS
from hidet_tuning.pool import in_thread
from hidet_tuning.trial import Trial
from tests.support.archives import edit_manifest
from tests.support.marks import sampled
from tests.support.processes import ROOT, Sandbox
from tests.support.tuning import double


class Pretended(Workers):
    """`stations` says how each worker differs from this process. `before(name, job)` sees each call."""

    def __init__(self):
        self.stations, self.calls, self.before = {}, [], lambda name, job: None

    def names(self):
        return list(self.stations)

    def call(self, name, function):
        job = function.func.__name__
        self.before(name, job)
        self.calls.append((name, job))
        if job == "describe":
            return evolve(function(), **{"process": name, "device": name, "processor": HERE} | self.stations[name])
        return pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(function))()))

    def did(self, job):
        return {name for name, done in self.calls if done == job}


HERE = CpuBackend().processor(None)
VERSION_1 = ROOT / "tests/formats/tuning-export-v1.hidet"


@pytest.fixture
def workers(offer, oracle, scratch_registry):
    workers = Pretended()
    scratch_registry.add(EXECUTORS, Executor("pretended", lambda scheduler: nullcontext(workers)))
    option.executor("pretended")
    return workers


def doubling(size=7):
    return trace_from(double(symbol([size])))


def knobs_of(compiled):
    return [kernel.knobs for kernel in compiled.kernels]


def use_cache(monkeypatch, folder):
    monkeypatch.setattr(records, "_folder", lambda: folder)


def test_every_device_compiles_and_measures_at_once(offer, oracle, workers):
    workers.stations = {"a": {}, "b": {}, "b again": {"device": "b"}}
    offer({"spin": 2}, {"spin": 1})
    meetings = {job: threading.Barrier(2, timeout=300) for job in ("build", "measure")}

    def meet(name, job):
        if job in meetings and (name, job) not in workers.calls:
            meetings[job].wait()

    workers.before = meet
    compiled = compile(doubling("n"), space=1, typical_sizes={"n": 7})
    assert knobs_of(compiled) == [{"spin": 1}] and compiled(np.ones(3, np.float32)).tolist() == [2] * 3
    assert workers.did("build") == workers.did("measure") == workers.did("release") == {"a", "b"}
    assert len(oracle.timed()) == 2 and not station._benches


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
    workers.stations = {"odd": difference}
    with pytest.raises(BuildError, match=f"no worker that can tune .*odd: .*{reason}"):
        doubling().build(space=1)
    workers.stations["good"] = {}
    assert knobs_of(doubling().build(space=1)) == [{"spin": 2}]
    assert workers.did("build") == workers.did("measure") == {"good"}


def test_a_named_arch_is_tuned_on_the_commonest_processor(offer, workers, monkeypatch, tmp_path):
    monkeypatch.setattr(CpuBackend, "can_run", lambda self, target: False)  # which this machine need not be able to
    offer({"spin": 2})
    workers.stations = {"here": {}, "a": {"processor": "Z80"}, "b": {"processor": "Z80"}}
    compile(doubling(), arch="generic", space=1).save(tmp_path / "model")
    assert knobs_of(load_compiled_graph(tmp_path / "model")) == [{"spin": 2}]
    assert "here" not in workers.did("measure")
    assert {document["key"]["processor"] for document in records.all_documents()} == {"Z80"}


@pytest.mark.parametrize("job", sampled(["build", "measure"], "measure"))
def test_a_lost_worker_costs_nothing_and_two_cost_one_candidate_for_one_build(offer, workers, job):
    offer({"spin": 1}, {"spin": 2})
    workers.stations = {"a": {}}

    def losing(times):
        def lose(name, asked):
            if asked == job and next(left, None) is not None:
                workers.stations = {name + "'": {}}
                raise ConnectionError

        left = iter(range(times))
        return lose

    workers.before = losing(1)
    assert knobs_of(doubling().build(space=1)) == [{"spin": 1}]
    workers.before = losing(2 if job == "measure" else 4)  # its batch is compiled first, and then it alone
    with pytest.warns(PluginWarning, match="spin=1.* were lost over it"):
        assert knobs_of(doubling(8).build(space=1)) == [{"spin": 2}]
    assert knobs_of(doubling(8).build(space=1)) == [{"spin": 1}]


def test_builds_take_turns_on_a_device(offer, oracle):
    offer({"spin": 2})
    running, usual, seen = threading.Lock(), oracle.alone, []

    def slowly(knobs, sizes):
        seen.append(is_alone := running.acquire(blocking=False))
        if is_alone:
            time.sleep(0.3)
            running.release()
        return usual(knobs, sizes)

    oracle.alone = slowly
    for build in [in_thread(partial(doubling(size).build, space=1)) for size in (7, 8)]:
        build.result()
    assert seen == [True] * 4


def test_a_worker_lets_go_of_a_build_that_has_vanished(oracle, monkeypatch, tmp_path):
    monkeypatch.setattr(station, "_ABANDONED_SECONDS", 0.01)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    trial = Trial(kind="compare", file="/far/0", others=["/far/1"], sizes={}, threads=1, entrants=[], seconds=1)
    assert station.measure("device", "session", trial, {"/far/0": b"only one of the two"}) is None
    deadline = time.monotonic() + 60
    while list(tmp_path.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not list(tmp_path.iterdir()) and not station._benches


def test_a_broken_executor_is_named_and_blames_no_candidate(offer, workers):
    offer({"spin": 1})
    workers.stations, workers.before = {"a": {}, "b": {}}, lambda name, job: job == "build" and 1 / 0
    with pytest.raises(PluginError, match="the executor 'pretended' raised ZeroDivisionError"):
        doubling().build(space=1)
    assert not records.all_documents()


def test_merged_records_repeat_a_search_with_a_budget(offer, oracle, workers, tmp_path, monkeypatch, capsys):
    workers.stations = {"a": {}, "b": {}, "c": {}}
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


def test_the_size_of_a_batch_does_not_change_the_search(offer, oracle, monkeypatch, tmp_path):
    """Space 1 ends before its last candidate, whose code space 2 offers again."""
    offer(*({"spin": spin} for spin in range(10, 1, -1)), large=[{"spin": 2, "step": 1}])
    oracle.cost = 10
    for cores in 1, 16:
        monkeypatch.setattr(shortlist, "usable_cores", lambda cores=cores: cores)
        assert knobs_of(doubling().build(space=2)) == [{"spin": 2, "step": 1}]


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (lambda manifest: manifest.update(version=2), "format version 2"),
        (lambda manifest: manifest.update(kind="flow graph"), "holds a flow graph"),
        (lambda manifest: manifest["content"]["records"][-1].update(cost="dear"), "damaged.*'dear'"),
        (lambda manifest: manifest["content"]["records"][-1].pop("key"), "damaged"),
    ],
)
def test_a_bad_file_merges_nothing(tmp_path, monkeypatch, capsys, edit, complaint):
    use_cache(monkeypatch, tmp_path / "tuning")
    (bad := tmp_path / "bad").write_bytes(VERSION_1.read_bytes())
    edit_manifest(bad, edit)
    assert main(["tuning", "merge", str(VERSION_1), str(bad)]) == 1
    assert re.search(complaint, capsys.readouterr().err) and not records.all_documents()


def test_version_1_still_merges_and_damaged_records_are_not_exported(tmp_path, monkeypatch, capsys):
    use_cache(monkeypatch, tmp_path / "tuning")
    assert main(["tuning", "merge", str(VERSION_1)]) == 0
    assert sorted(document["key"]["trial"] for document in records.all_documents()) == ["race", "time"]
    (tmp_path / "tuning" / f"{'0' * 32}.json").write_text("[]")
    assert main(["tuning", "export", str(tmp_path / "again")]) == 0
    assert capsys.readouterr().out.endswith(f"wrote 2 records to {tmp_path / 'again'}\n")
    with pytest.raises(HidetValueError, match="is a saved tuning export, and not a model"):
        compile(tmp_path / "again")


def test_settings_that_cannot_take_effect_raise(offer, tmp_path, capsys):
    option.executor("locl")
    with pytest.raises(UnsupportedError, match=r"no enabled plugin has the executor 'locl'.*did you mean 'local'"):
        doubling().build(space=1)
    option.executor("local")
    option.scheduler("tcp://127.0.0.1:1")
    with pytest.raises(HidetValueError, match="'local' has no use for the scheduler"):
        doubling().build(space=1)
    trace_from(-symbol([2])).save(model := str(tmp_path / "model"))
    assert main(["compile", model, "-o", str(tmp_path / "out"), "--executor", "local"]) == 1
    assert "--executor is for tuning, so it needs --space 1 or 2" in capsys.readouterr().err


def test_a_working_directory_may_not_name_a_scheduler(tmp_path):
    (tmp_path / "hidet.toml").write_text('scheduler = "tcp://127.0.0.1:1"')
    assert "may not set 'scheduler'" in Sandbox(tmp_path).hidet("cache", status=1).stderr
