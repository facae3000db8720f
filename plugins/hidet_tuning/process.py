"""A child process that runs trials, so that a crash or a hang costs one candidate and not the build.

    to the child      a trial, as a line of JSON
    from the child    an empty line when untested code is about to run, and then the result

The child sets its own alarm, so one that hangs ends even if the build has been killed.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress

from attrs import asdict

from hidet_core import BuildError
from hidet_tuning.measure import measure
from hidet_tuning.trial import Result, Trial


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a kernel may print
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the build to handle
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])

    def set_alarm(seconds: float) -> None:
        if signal.setitimer(signal.ITIMER_REAL, seconds)[0] == 0:
            print(file=replies, flush=True)

    for line in sys.stdin:
        result = measure(Trial(**json.loads(line)), set_alarm)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(json.dumps(asdict(result)), file=replies, flush=True)


class TrialProcess:
    """Starts a child when one is needed, and a fresh one after any fault, which may have damaged its memory."""

    _child: subprocess.Popen[bytes] | None = None

    def _start(self) -> subprocess.Popen[bytes]:
        self._log, pipe = tempfile.TemporaryFile(), subprocess.PIPE  # noqa: SIM115 - closed by stop
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        try:
            return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._log, env=environment)
        except OSError as error:
            self._log.close()
            raise BuildError(f"cannot start {sys.executable!r} as the tuner's worker: {error.strerror}") from None

    def run(self, trial: Trial, *, is_retry: bool = False) -> Result:
        child = self._child = self._child or self._start()
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError):
            child.stdin.write(json.dumps(asdict(trial)).encode() + b"\n")
            child.stdin.flush()
        if has_started := (line := child.stdout.readline()) == b"\n":
            line = child.stdout.readline()
        if line.endswith(b"\n"):
            if (result := Result(**json.loads(line))).fault:
                self.stop()
            return result

        status = child.wait()
        self._log.seek(0)
        last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        cause = signal.strsignal(-status) if status < 0 else last_line or f"exit status {status}"
        self.stop()
        if status == -signal.SIGALRM:
            return Result(fault="it hangs")
        if not is_retry:  # the cause may lie outside, or with an earlier trial
            return self.run(trial, is_retry=True)
        if not has_started:
            raise BuildError(f"the tuner's worker died before it ran any candidate: {cause}")
        return Result(fault=f"it crashes ({cause})")

    def stop(self) -> None:
        if self._child is not None:
            self._child.kill()
            with suppress(BrokenPipeError), self._child, self._log:
                self._child = None
