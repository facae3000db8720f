"""One engine in a process of its own, which is stopped whenever it is not answering a request.

Idle thread pools spin, and would take cores from the engine being timed. SIGSTOP silences them whatever their make.
"""

import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from benchmarks.engines import Arrays, Engine, KernelTime, Session
from benchmarks.errors import BenchmarkError

_MIN_CALLS = 3


class Server:
    """The requests that a worker answers."""

    _session: Session

    def load(self, engine: Engine, model: Path, threads: int, scratch: Path) -> tuple[str, float]:
        """The engine's version, and the seconds from importing it to having the model ready."""
        start = time.perf_counter()
        self._session = engine.load(model, threads, scratch)
        return self._session.version, time.perf_counter() - start

    def run(self, feeds: Arrays) -> Arrays:
        return self._session.run(feeds)

    def time(self, feeds: Arrays, seconds: float) -> float:
        """The median milliseconds of a call, after a warm-up: the other engines have had the caches meanwhile."""
        self._calls(feeds, seconds / 4, 1)
        return 1e3 * statistics.median(self._calls(feeds, seconds, _MIN_CALLS))

    def kernels(self, feeds: Arrays) -> list[KernelTime]:
        return self._session.kernels(feeds)

    def _calls(self, feeds: Arrays, seconds: float, at_least: int) -> list[float]:
        run, durations = self._session.run, list[float]()
        deadline = time.perf_counter() + seconds
        while (start := time.perf_counter()) < deadline or len(durations) < at_least:
            run(feeds)
            durations.append(time.perf_counter() - start)
        return durations


def _serve(connection: Connection) -> None:
    server = Server()
    while True:
        request, arguments = connection.recv()
        try:
            answer, failure = getattr(server, request)(*arguments), None
        except Exception as error:  # each engine has exceptions of its own
            answer, failure = None, f"{type(error).__name__}: {error}"
        connection.send((answer, failure))


class Worker:
    """The benchmark's end of the process. Leaving the `with` block ends it, stopped or not."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hidet-benchmark-")))
            self._connection, theirs = map(stack.enter_context, Pipe())
            path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
            # In a process group of its own, the terminal's `fg` cannot wake it; and if this process is killed
            # outright, the kernel hangs up on the orphaned group rather than leave it stopped for ever.
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # standard output may be the JSON report
                env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
            theirs.close()
            stack.callback(self._end)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    def ask(self, request: str, *arguments: object) -> Any:
        """Wake the process, call a method of its `Server`, and stop it again."""
        self._process.send_signal(signal.SIGCONT)
        try:
            self._connection.send((request, arguments))
            answer, failure = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            how = f"signal {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
            raise BenchmarkError(f"{self.engine.name} died during {request!r}, with {how}") from None
        os.kill(self.pid, signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)  # returns once all of its threads have stopped
        if failure is not None:
            raise BenchmarkError(f"{self.engine.name} failed during {request!r}: {failure}")
        return answer

    def _end(self) -> None:
        if self._process.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)  # the group holds any compiler that it has started
        self._process.wait()


if __name__ == "__main__":
    try:
        _serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        sys.exit("the benchmark has gone")
