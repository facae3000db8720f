"""Engines whose behaviour the tests know. Workers import them by name, so they are not in a test module."""

import os
import signal
import subprocess
import threading
from functools import partial
from pathlib import Path

from benchmarks.engines import Engine, Session


def is_still(pid):
    status = Path(f"/proc/{pid}/status")
    return not status.exists() or "State:\tT" in status.read_text()


def _spy(job):
    """Doubles its input. Each call logs its process, and whether every other engine's process is stopped or gone."""
    with open(job.path / "pids", "a") as pids:
        print(os.getpid(), file=pids)

    def run(feeds):
        others = set(map(int, (job.path / "pids").read_text().split())) - {os.getpid()}
        with open(job.path / "calls", "a") as calls:
            print(os.getpid(), all(map(is_still, others)), file=calls)
        return {"y": feeds["x"] * 2}

    return Session(f"{job.threads} threads", run)


def _inexact(job):
    return Session("1", lambda feeds: {"y": feeds["x"] * 2.001})


def _refusing(job):
    raise NotImplementedError("no such operator")


def _dying(job):
    return Session("1", lambda feeds: os.kill(os.getpid(), signal.SIGKILL))


def _builder(job):
    """Runs a program and fills 200 MiB, unless its cache has the result."""
    if not (built := job.scratch / "built").exists():
        subprocess.run(["true"], check=True)
        built.write_bytes((b"2" * 200 * 2**20)[:1])
    return Session("1", lambda feeds: {"y": feeds["x"] * 2}, save=lambda path: path.write_bytes(built.read_bytes()))


def _saved(job):
    factor = int(job.path.read_text())
    return Session("1", lambda feeds: {"y": feeds["x"] * factor})


def _crowded(job):
    """A thread is answered only once three more are waiting, unless it is the only one beside the main thread."""
    gate = threading.Barrier(4, timeout=60)

    def run(feeds):
        if threading.active_count() > 2:
            gate.wait()
        return {"y": feeds["x"] * 2}

    return Session("1", run)


def _racy(job):
    return Session("1", lambda feeds: {"y": feeds["x"] * (3 if threading.current_thread().name.endswith("_2") else 2)})


def _setup(load, job):
    return lambda: load(job)


def _engine(name, load, **options):
    return Engine(name, partial(_setup, load), **options)


FIRST, SECOND = _engine("first", _spy), _engine("second", _spy)
INEXACT, REFUSING, DYING = _engine("inexact", _inexact), _engine("refusing", _refusing), _engine("dying", _dying)
BUILDER = _engine("builder", _builder, caches=True, saved=_engine("builder", _saved))
FORGETFUL = _engine("forgetful", _builder, saved=INEXACT)
CROWDED, RACY = _engine("crowded", _crowded), _engine("racy", _racy)
