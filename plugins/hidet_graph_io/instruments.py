"""The instruments behind `PassContext.save_graph_instrument` and `profile_pass_instrument`."""

import os
import time
from pathlib import Path

from hidet_core import FlowGraph, GraphPassInstrument, HidetValueError


class SaveGraphInstrument(GraphPassInstrument):
    """Writes the graph as text, as given and after each pass, into numbered files."""

    def __init__(self, out_dir: str | os.PathLike[str]) -> None:
        self._folder = Path(out_dir)
        self._count = 0

    def before_all_passes(self, graph: FlowGraph) -> None:
        self.after_pass("given", graph)

    def after_pass(self, pass_name: str, graph: FlowGraph) -> None:
        name = "".join(letter if letter.isalnum() else "_" for letter in pass_name)
        _write(self._folder / f"{self._count:02}_{name}.txt", "w", str(graph))
        self._count += 1


class ProfileInstrument(GraphPassInstrument):
    """Reports the time that each pass takes, and the number of operators that it leaves."""

    def __init__(self, log_file: str | os.PathLike[str] | None, print_stdout: bool) -> None:
        self._log = None if log_file is None else Path(log_file)
        self._print = print_stdout or log_file is None
        self._started = 0.0

    def before_pass(self, pass_name: str, graph: FlowGraph) -> None:
        self._started = time.perf_counter()

    def after_pass(self, pass_name: str, graph: FlowGraph) -> None:
        line = f"{pass_name:<32} {1e3 * (time.perf_counter() - self._started):9.1f} ms {len(graph.nodes):7} operators"
        if self._print:
            print(line)
        if self._log is not None:
            _write(self._log, "a", line)


def _write(path: Path, mode: str, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode, encoding="utf-8") as file:
            print(text, file=file)
    except OSError as error:
        raise HidetValueError(f"cannot write {path}: {error.strerror}") from None
