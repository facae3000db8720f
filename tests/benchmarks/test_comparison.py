import itertools
import math
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from attrs import evolve

from benchmarks.comparison import BETTER_PEER, Comparison, Ratio, Settings, benchmark, compare, relative_error
from benchmarks.engines import ENGINES
from benchmarks.errors import BenchmarkError
from benchmarks.models import Case
from benchmarks.serving import Load, serve
from benchmarks.worker import Burst
from tests.benchmarks.fake_engines import BUILDER, CROWDED, DYING, FIRST, FORGETFUL, INEXACT, RACY, REFUSING, SECOND
from tests.support.processes import ROOT

BRIEF = Settings(seconds=0, threads=3)


@pytest.fixture
def case(tmp_path):
    return Case("spy", "small", tmp_path, {"x": np.arange(4.0)})


def pids(folder):
    return [int(pid) for pid in (folder / "pids").read_text().split()]


def assert_ended(folder):
    for pid in pids(folder):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.long
def test_engines_take_turns_in_alternating_order_while_the_other_is_stopped(tmp_path, case):
    result = benchmark(case, [FIRST, SECOND], BRIEF)
    first, second = pids(tmp_path)
    assert len({first, second, os.getpid()}) == 3
    callers, alone = zip(*map(str.split, (tmp_path / "calls").read_text().splitlines()), strict=True)
    assert set(alone) == {"True"}
    start_and_check, warm_up_and_timed = [first, first, second, second, second, first], 1 + 1
    turns = itertools.islice(itertools.cycle([first, second, second, first]), 2 * 15)
    assert list(map(int, callers)) == start_and_check + [pid for pid in turns for _ in range(warm_up_and_timed)]

    own, peer = result.timings
    assert (own.engine, own.version, own.error, peer.error) == ("first", "3 threads", 0.0, None)
    assert result.comparisons == [Comparison("first", "second", Ratio.of(own.rounds_ms, peer.rounds_ms))]
    assert len(own.rounds_ms) == 15
    assert own.median_ms == sorted(own.rounds_ms)[7]
    assert_ended(tmp_path)


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        (INEXACT, "first disagrees with inexact on spy, small: the relative error is 0.0005"),
        (DYING, "dying died during 'start', with signal SIGKILL"),
    ],
)
def test_nothing_is_timed_unless_the_outputs_agree(tmp_path, case, engine, message):
    with pytest.raises(BenchmarkError, match=message):
        benchmark(case, [FIRST, engine], BRIEF)
    assert len((tmp_path / "calls").read_text().splitlines()) <= 3  # two to start, and one to check
    assert_ended(tmp_path)


@pytest.mark.long
def test_an_engine_that_cannot_load_says_why(tmp_path, case):
    with pytest.raises(BenchmarkError, match="refusing failed during 'start': NotImplementedError: no such operator"):
        benchmark(case, [FIRST, REFUSING], BRIEF)
    assert_ended(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.long
def test_a_signal_leaves_no_stopped_process_and_no_folder(tmp_path, number):
    source = """
import pathlib, signal, sys
from benchmarks.engines import Job
from benchmarks.program import run_program
from benchmarks.worker import Worker
from tests.benchmarks.fake_engines import FIRST

def main():
    with Worker(FIRST) as worker:
        worker.ask("start", FIRST, Job(pathlib.Path(sys.argv[1]), 1, worker.scratch), {"x": 1})
        print(worker.scratch, flush=True)
        sys.stdin.read()

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
run_program(main)
"""
    command = [sys.executable, "-c", source, tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        scratch = process.stdout.readline().strip()
        assert os.path.isdir(scratch)
        process.send_signal(number)
        assert process.wait(timeout=60) == 128 + number
    assert not os.path.exists(scratch)
    assert_ended(tmp_path)


@pytest.mark.long
def test_restarts_are_new_processes_on_the_same_cache_or_on_the_saved_file(tmp_path, case):
    starts = benchmark(case, [BUILDER, SECOND], evolve(BRIEF, restarts=True)).starts
    assert [(start.engine, start.kind, start.ran_programs) for start in starts] == [
        ("builder", "cold", True),
        ("second", "cold", False),
        ("builder", "warm", False),
        ("builder", "file", False),
        ("second", "file", False),
    ]
    # Only building takes 200 MiB, and gives it back.
    assert starts[0].peak_bytes > 200 * 2**20 > max(start.peak_bytes for start in starts[1:])
    assert len(set(pids(tmp_path))) == 1 + 3
    assert_ended(tmp_path)


@pytest.mark.long
def test_a_saved_file_is_checked_too(case):
    with pytest.raises(BenchmarkError, match="inexact disagrees with second"):
        benchmark(case, [FORGETFUL, SECOND], evolve(BRIEF, restarts=True))


@pytest.mark.long
def test_a_kept_cache_is_warm_the_second_time(tmp_path, case):
    settings = evolve(BRIEF, cache=tmp_path / "kept")
    starts = [benchmark(case, [BUILDER, SECOND], settings).starts[0] for _ in range(2)]
    assert [(start.kind, start.ran_programs) for start in starts] == [("cold", True), ("warm", False)]


def test_the_better_peer_is_chosen_in_each_round_and_variants_meet_their_baselines():
    rounds = {
        "hidet": [1, 1, 1],
        "hidet-dynamic": [2, 2, 2],
        "hidet-torch": [2, 2, 2],
        "onnxruntime": [2, 9, 9],
        "openvino": [9, 3, 9],
        "inductor": [8, 8, 8],
    }
    ratios = {(c.engine, c.against): c.ratio.median for c in compare([ENGINES[name] for name in rounds], rounds)}
    assert ratios == {
        ("hidet-dynamic", "hidet"): 0.5,
        ("hidet-torch", "inductor"): 4,
        ("hidet", "hidet-torch"): 2,
        ("hidet", "onnxruntime"): 9,
        ("hidet", "openvino"): 9,
        ("hidet", "inductor"): 8,
        ("hidet", BETTER_PEER): 3,
    }
    del rounds["openvino"]
    assert BETTER_PEER not in {c.against for c in compare([ENGINES[name] for name in rounds], rounds)}


@pytest.mark.long
def test_callers_are_in_the_engine_at_once(case):
    service, _ = serve(case, [CROWDED, SECOND], 4, BRIEF)
    assert (service.alone.callers, service.alone.calls, service.crowd.callers, service.crowd.calls) == (1, 15, 4, 60)
    rates = zip(service.alone.rounds_per_second, service.crowd.rounds_per_second, strict=True)
    assert service.scaling.highest == max(crowd / alone for alone, crowd in rates)


@pytest.mark.long
def test_every_caller_must_get_the_right_answer(case):
    with pytest.raises(BenchmarkError, match="racy disagrees with second"):
        serve(case, [RACY, SECOND], 4, BRIEF)


def test_percentiles_are_over_the_calls_of_all_rounds():
    bursts = [Burst(list(range(100)), 2.0, [{}, {}]), Burst([100], 0.5, [{}, {}])]
    assert Load.of(bursts) == Load(callers=2, calls=101, rounds_per_second=[50, 2], p50_ms=50, p99_ms=99)


def test_ratios_are_taken_within_each_round():
    # The ratio of the two medians would be 1.
    assert Ratio.of([1, 2, 3, 4, 10], [2, 3, 12, 20, 1]) == Ratio(2, 1.5, 4, 0.1, 5)


@pytest.mark.parametrize(
    ("out", "ref", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([-2.0], [-1.0], 1.0),
        ([3e300, 4.5e300], [3e300, 4e300], 0.1),
        ([0.0], [0.0], 0.0),
        ([], [], 0.0),
        ([math.nan, -math.inf, 1.0], [math.nan, -math.inf, 1.0], 0.0),
        ([1.0], [0.0], math.inf),
        ([math.nan], [1.0], math.inf),
        ([math.inf], [-math.inf], math.inf),
        ([[1.0]], [1.0], math.inf),
        ([1], [1.0], math.inf),
    ],
)
def test_relative_error(out, ref, error):
    exact = np.ones(3)
    assert relative_error({"a": exact, "b": np.array(out)}, {"a": exact, "b": np.array(ref)}) == pytest.approx(error)


def test_a_missing_output_is_an_infinite_error():
    assert relative_error({}, {"y": np.ones(1)}) == math.inf
