"""Loaded into each worker of the tests' clusters. It notes every trial, and gives some knobs another meaning."""

import functools
import inspect
import json
import os
import signal
import time
from pathlib import Path

from attrs import evolve

from hidet_cpu.backend import CpuBackend
from hidet_tuning import process as worker
from hidet_tuning import worker as station
from hidet_tuning.trial import read_trial_file

FOLDER = Path(os.environ["CLUSTER_FOLDER"])
ask = inspect.unwrap(worker._Process.ask)  # Dask loads this file twice


@functools.wraps(ask)
def watched(process, trial):
    steps = read_trial_file(trial.file)[0].plan.steps
    knobs = steps[0].choose(trial.entrants[0][0]).knobs if trial.kind == "time" else {}
    if (mark := FOLDER / f"kill-at-{knobs.get('spin')}").exists():
        if mark.read_text() == "once":
            mark.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    patience = 0.01 if knobs.get("spin") == 1 << 50 else 900  # so that no stall is taken for a hang
    answer = ask(process, evolve(trial, patience=patience))
    note = {"worker": os.environ["WORKER"], "file": trial.file, "start": start, "end": time.monotonic()}
    with (FOLDER / "trials").open("a") as log:
        log.write(json.dumps(note) + "\n")
    return answer


worker._Process.ask = watched
if machine := os.environ.get("MACHINE"):
    station._machine = lambda: machine
if processor := os.environ.get("PROCESSOR"):
    CpuBackend.processor = lambda self, target: processor
