"""Sharing records and devices among builds, and the settings that choose an executor."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from types import SimpleNamespace

import numpy as np
import pytest

from hidet.cli import main
from hidet_core import HidetValueError, Target, TensorSpec, Tuner, UnsupportedError, compile, option, symbol, trace_from
from hidet_core.build.tuner import TUNERS
from hidet_core.ir import float32
from hidet_core.runtime import Plan, Signature, Step
from hidet_tuning import kernel_search, records
from hidet_tuning.session import Session, plan_digest
from tests.support.archives import edit_manifest
from tests.support.processes import ROOT, Sandbox
from tests.support.tuning import doubling, knobs_of

VERSION_1 = ROOT / "tests/formats/tuning-export-v1.hidet"


def use_cache(monkeypatch, folder):
    monkeypatch.setattr(records, "_folder", lambda: folder)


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
    with ThreadPoolExecutor(2) as builders:
        for build in [builders.submit(copy_context().run, doubling(size).build, space=1) for size in (7, 8)]:
            build.result()
    assert seen == [True] * 4


def test_the_size_of_a_batch_does_not_change_the_search(offer, oracle, monkeypatch, tmp_path):
    """Space 1 ends before its last candidate, whose code space 2 offers again."""
    offer(*({"spin": spin} for spin in range(10, 1, -1)), large=[{"spin": 2, "step": 1}])
    oracle.cost = 10
    for cores in 1, 16:
        monkeypatch.setattr(kernel_search, "usable_cores", lambda cores=cores: cores)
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


def test_version_1_records_are_found_under_their_keys(tmp_path, monkeypatch):
    use_cache(monkeypatch, tmp_path / "tuning")
    assert main(["tuning", "merge", str(VERSION_1)]) == 0
    for document in records.all_documents():
        subject = dict(document["key"])
        target, processor, _, threads = map(subject.pop, ("target", "processor", "compiler", "threads"))
        pool = SimpleNamespace(processor=processor)
        assert Session(None, Target(**target), None, pool, None, 1, threads).known(subject).cost == document["cost"]
    x = TensorSpec("x", float32, (7,))
    plan = Plan(Signature((x,), (x,)), (), (Step("copy", "cpu", (), 0, (0, 1), (), (x,), (x,)),), {})
    assert plan_digest(plan, ["code"]) == "60e23cad64f74630978482688fe5b9ceeeee404825bfc8e820c17be28678c5f0"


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
    assert "may not set 'scheduler'" in Sandbox(tmp_path).hidet("plugins", status=1).stderr


def test_switched_off_it_tunes_nothing_and_tuned_files_still_run(offer, oracle, tmp_path):
    offer({"spin": 1})
    compile(doubling("n"), space=1, typical_sizes={"n": 7}).save(tmp_path / "tuned")
    checks = """
        import sys, hidet, pytest
        from hidet.cli import main
        tuned, graph = hidet.load_compiled_graph("tuned"), hidet.trace_from(-hidet.symbol([2]))
        assert tuned.kernels[0].knobs == {"spin": 1}
        assert all(tuned(hidet.ones([size])).tolist() == [2] * size for size in (7, 100))
        assert hidet.compile(graph)(hidet.ones([2])).tolist() == [-1, -1]
        with pytest.raises(hidet.HidetError, match="search space 1 needs; the plugin 'tuning' is disabled"):
            hidet.compile(graph, space=1)
        graph.save("graph")
        assert main("compile graph -o out --space 1 --budget 3".split()) == 1
        assert "hidet_tuning.tuner" not in sys.modules
    """
    (tmp_path / "hidet.toml").write_text('[plugins]\ndisable = ["tuning"]')
    complaint = "hidet: error: --budget limits tuning, and the plugin 'tuning' is not enabled\n"
    assert Sandbox(tmp_path).script(checks).stderr == complaint


def test_another_plugin_can_be_the_tuner(scratch_registry):
    def tune(request):
        builds = [request.build(request.graph, target) for target in request.targets]
        seen.extend(fusion.task.name for build in builds for fusion, _ in build.kernels)
        return [build.variant for build in builds]

    seen = []
    scratch_registry.add(TUNERS, Tuner("mine", tune))
    assert trace_from(-symbol([2])).build(space=2)(np.ones(2, np.float32)).tolist() == [-1, -1] and len(seen) == 1
