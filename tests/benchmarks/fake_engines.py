"""Engines whose behaviour the tests know. Workers import them by name, so they are not in a test module."""

import os
import signal
from pathlib import Path

from benchmarks.engines import Engine, Session


def is_stopped(pid):
    return "State:\tT" in Path(f"/proc/{pid}/status").read_text()


def _spy(model, threads, scratch):
    """Doubles its input. Each call logs its process, and whether every other engine's process is stopped."""
    with open(model / "pids", "a") as pids:
        print(os.getpid(), file=pids)

    def run(feeds):
        others = set(map(int, (model / "pids").read_text().split())) - {os.getpid()}
        with open(model / "calls", "a") as calls:
            print(os.getpid(), all(map(is_stopped, others)), file=calls)
        return {"y": feeds["x"] * 2}

    return Session(f"{threads} threads", run)


def _inexact(model, threads, scratch):
    return Session("1", lambda feeds: {"y": feeds["x"] * 2.001})


def _refusing(model, threads, scratch):
    raise NotImplementedError("no such operator")


def _dying(model, threads, scratch):
    return Session("1", lambda feeds: os.kill(os.getpid(), signal.SIGKILL))


FIRST, SECOND = Engine("first", _spy), Engine("second", _spy)
INEXACT, REFUSING, DYING = Engine("inexact", _inexact), Engine("refusing", _refusing), Engine("dying", _dying)
