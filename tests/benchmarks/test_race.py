import itertools
import math
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.errors import BenchmarkError
from benchmarks.race import Ratio, Settings, race, relative_error
from tests.benchmarks.fake_engines import DYING, FIRST, INEXACT, REFUSING, SECOND
from tests.support.processes import ROOT

CASES = {"small": {"x": np.arange(4.0)}}
BRIEF = Settings(seconds=0, threads=3)


def pids(folder):
    return [int(pid) for pid in (folder / "pids").read_text().split()]


def assert_ended(folder):
    for pid in pids(folder):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_engines_take_turns_in_alternating_order_while_the_other_is_stopped(tmp_path):
    (result,) = race("spy", tmp_path, CASES, [FIRST, SECOND], BRIEF)
    first, second = pids(tmp_path)
    assert len({first, second, os.getpid()}) == 3
    callers, alone = zip(*map(str.split, (tmp_path / "calls").read_text().splitlines()), strict=True)
    assert set(alone) == {"True"}
    check, warm_up_and_timed = [second, first], 1 + 3
    turns = itertools.islice(itertools.cycle([first, second, second, first]), 2 * 15)
    assert list(map(int, callers)) == check + [pid for pid in turns for _ in range(warm_up_and_timed)]

    own, peer = result.timings
    assert (own.engine, own.version, own.error, own.ratio) == ("first", "3 threads", 0.0, None)
    assert (peer.error, peer.ratio) == (None, Ratio.of(own.rounds_ms, peer.rounds_ms))
    assert len(own.rounds_ms) == 15
    assert own.median_ms == sorted(own.rounds_ms)[7]
    assert_ended(tmp_path)


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        (INEXACT, "inexact disagrees with first on spy, small: the relative error is 0.0005"),
        (DYING, "dying died during 'run', with signal SIGKILL"),
    ],
)
def test_nothing_is_timed_unless_the_outputs_agree(tmp_path, engine, message):
    with pytest.raises(BenchmarkError, match=message):
        race("spy", tmp_path, CASES, [engine, FIRST], BRIEF)
    assert len((tmp_path / "calls").read_text().splitlines()) == 1
    assert_ended(tmp_path)


def test_an_engine_that_cannot_load_says_why(tmp_path):
    with pytest.raises(BenchmarkError, match="refusing failed during 'load': NotImplementedError: no such operator"):
        race("spy", tmp_path, CASES, [FIRST, REFUSING], BRIEF)
    assert_ended(tmp_path)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_stopped_process_and_no_folder(tmp_path, number):
    source = """
import pathlib, signal, sys
from benchmarks.program import run_program
from benchmarks.worker import Worker
from tests.benchmarks.fake_engines import FIRST

def main():
    with Worker(FIRST) as worker:
        worker.ask("load", FIRST, pathlib.Path(sys.argv[1]), 1, worker.scratch)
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
