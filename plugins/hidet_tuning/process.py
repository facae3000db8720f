"""A process that carries out trials, so that a crash or a hang costs one candidate and not the build.

    to the worker      a trial, as a line of JSON
    from the worker    an empty line once the entrants' code is about to run, and then the result

The worker sets its own alarm, so one that hangs ends even if the build has been killed.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from attrs import asdict

from hidet_core.errors import BuildError
from hidet_tuning.measure import measure
from hidet_tuning.trial import Result, Runner, Trial


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a kernel may print
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the build to handle
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])

    def starting(seconds: float) -> None:
        if signal.setitimer(signal.ITIMER_REAL, seconds)[0] == 0:
            print(file=replies, flush=True)

    for line in sys.stdin:
        result = measure(Trial(**json.loads(line)), starting)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(asdict(result)), file=replies, flush=True)


class _Process:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by stop
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        try:
            self._child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, env=environment
            )
        except OSError as error:
            self._log.close()
            raise BuildError(f"cannot start {sys.executable!r} as the tuner's worker: {error.strerror}") from None

    def ask(self, trial: Trial) -> tuple[Result | None, bool]:
        """The result, unless the process died; and whether it got as far as the entrants' code."""
        assert self._child.stdin and self._child.stdout
        with suppress(BrokenPipeError):
            self._child.stdin.write(json.dumps(asdict(trial)).encode() + b"\n")
            self._child.stdin.flush()
        if started := (line := self._child.stdout.readline()) == b"\n":
            line = self._child.stdout.readline()
        return Result(**json.loads(line)) if line.endswith(b"\n") else None, started

    def has_hung(self) -> bool:
        return self._child.wait() == -signal.SIGALRM

    def cause_of_death(self) -> str:
        if (status := self._child.wait()) < 0:
            return signal.strsignal(-status) or f"signal {-status}"
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {status}"

    def stop(self) -> None:
        self._child.kill()
        with suppress(BrokenPipeError), self._child, self._log:
            pass


class _Worker:
    """Starts a process when one is needed, and a fresh one after any fault, which may have damaged its memory."""

    def __init__(self) -> None:
        self._process: _Process | None = None

    def run(self, trial: Trial, *, again: bool = False) -> Result:
        process = self._process = self._process or _Process()
        result, started = process.ask(trial)
        if result is not None:
            if result.fault:
                self.stop()
            return result
        has_hung, cause = process.has_hung(), process.cause_of_death()
        self.stop()
        if has_hung:
            return Result(fault="it hangs")
        if not again:  # the cause may lie outside, or with an earlier trial
            return self.run(trial, again=True)
        if not started:
            raise BuildError(f"the tuner's worker died before it ran any candidate: {cause}")
        return Result(fault=f"it crashes ({cause})")

    def stop(self) -> None:
        if self._process is not None:
            self._process.stop()
            self._process = None


@contextmanager
def local_runner() -> Iterator[Runner]:
    worker = _Worker()
    try:
        yield worker.run
    finally:
        worker.stop()
