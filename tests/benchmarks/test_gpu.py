"""The GPU benchmark's own code, at tiny sizes. On the simulator its torch runs on the CPU."""

import json
import os
import time
from functools import partial

import pytest
import torch

from benchmarks.errors import BenchmarkError
from benchmarks.gpu.comparison import Settings, benchmark, check, ratios
from benchmarks.gpu.parts import PARTS, Worker
from tests.cuda_rig import gpu
from tests.support.processes import ROOT, Sandbox


@pytest.fixture
def run(tmp_path):
    return partial(Sandbox(tmp_path, {"PYTHONPATH": str(ROOT)} | gpu.environment()).run, "-m", "benchmarks.gpu")


@pytest.mark.long
def test_checks_come_first_and_then_the_timings(run, tmp_path):
    checks, timed = ["checks:softmax"], ["matmul:square-float16"]
    done = run(*timed, *checks, "--tiny", "--seconds", 0, "--no-inductor", "--json", "out.json")
    document = json.loads((tmp_path / "out.json").read_text())
    assert list(document["results"]) == checks + timed
    assert done.stdout.startswith(document["card"])
    assert ("simulator" in document["card"]) == gpu.simulated
    assert "the times mean nothing" in done.stdout
    for result in map(document["results"].get, timed):
        assert 0 < result["error"] < 2e-3
        assert {engine: len(rounds) for engine, rounds in result["rounds_ms"].items()} == {"hidet": 15, "eager": 15}
        assert f"hidet runs at {result['ratios']['eager']['median']:.2f} times this speed" in done.stdout


@pytest.mark.long
def test_every_part_and_inductor(run):
    quick = "--tiny", "--seconds", 0
    own = [cases for part, cases in PARTS.items() if part not in ("cudnn", "cublas")]  # tests/extras runs those
    report = run(*quick, "--no-inductor").stdout
    assert report.count(" ok") + report.count("skipped: this torch has no CUDA") >= sum(map(len, own))
    assert "times inductor's speed" in run("convnets:resnet18", *quick, "--dtype", "float32", "--batch", 2).stdout


@pytest.mark.long
@pytest.mark.skipif(not gpu.simulated, reason="needs a GPU that is too small")
def test_a_failure_is_reported_and_the_next_case_runs(run):
    done = run("checks:streams", "checks:softmax", "--tiny", status=1, **gpu.environment(memory=12_000))
    assert "streams           FAILED: HidetMemoryError" in done.stdout
    assert "softmax           ok" in done.stdout
    assert "1 of 2 cases failed: checks:streams" in done.stderr


@pytest.mark.long
def test_a_worker_that_dies_or_hangs_is_an_error():
    worker = Worker()
    for message, seconds, *call in ("died", 600, os._exit, 1), ("no answer", 0, time.sleep, 600):
        with pytest.raises(BenchmarkError, match=message):
            worker.call(seconds, *call)
        worker.end()


@pytest.mark.parametrize(
    ("hidet", "eager", "inductor", "message"),
    [
        (1.001, 1, 1, None),
        (1.003, 1, 1, "hidet's relative error is 0.003"),
        (1.02, 1.01, 1, None),
        (1.04, 1.01, 1, "at most 0.03"),
        (float("nan"), 1, 1, "hidet's relative error is inf"),
        (1, 1, 2, "inductor's"),
        (1, float("nan"), 1, "nothing can be checked"),
    ],
)
def test_a_wrong_answer_is_not_timed(hidet, eager, inductor, message):
    values = {"hidet": hidet, "eager": eager, "inductor": inductor}
    runs = {engine: partial(torch.full, [3], value) for engine, value in values.items()}
    if message:
        with pytest.raises(BenchmarkError, match=message):
            check(runs, torch.ones(3), "float16")
    else:
        assert check(runs, torch.ones(3), "float16") == pytest.approx(hidet - 1, rel=1e-3)


def test_rounds_alternate_and_a_ratio_above_one_favours_hidet():
    order = []
    runs = {"hidet": lambda: order.append("h") or 2.0, "eager": lambda: order.append("e") or 3.0}
    rounds = benchmark(runs, lambda run: run(), Settings(rounds=4, seconds=0))
    assert "".join(order) == "hehehe" + "heehheeh"
    assert ratios(rounds)["eager"].median == 1.5
