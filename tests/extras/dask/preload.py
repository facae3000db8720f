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
from hidet_tuning import worker
from hidet_tuning.process import TrialProcess
from hidet_tuning.trial import read_trial_file

FOLDER = Path(os.environ["CLUSTER_FOLDER"])
run = inspect.unwrap(TrialProcess.run)  # Dask loads this file twice


@functools.wraps(run)
def watched(process, trial, **options):
    steps = read_trial_file(trial.files[0])[0].plan.steps
    knobs = steps[0].choose(trial.candidates[0][0]).knobs if trial.kind == "time" else {}
    if (mark := FOLDER / f"kill-at-{knobs.get('spin')}").exists():
        if mark.read_text() == "once":
            mark.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    patience = 0.01 if knobs.get("spin") == 1 << 50 else 900  # so that no stall is taken for a hang
    answer = run(process, evolve(trial, patience=patience), **options)
    note = {"worker": os.environ["WORKER"], "file": trial.files[0], "start": start, "end": time.monotonic()}
    with (FOLDER / "trials").open("a") as log:
        log.write(json.dumps(note) + "\n")
    return answer


TrialProcess.run = watched
if machine := os.environ.get("MACHINE"):
    worker._machine = lambda: machine
if processor := os.environ.get("PROCESSOR"):
    CpuBackend.processor = lambda self, target: processor
