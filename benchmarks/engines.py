"""The engines that can be timed. To add a peer, write its `load` function and add a row to `ENGINES`.

Each `load` runs in a process of its own, so the imports are inside the functions.
"""

# ruff: noqa: PLC0415

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from attrs import frozen
from numpy.typing import NDArray

Arrays: TypeAlias = dict[str, NDArray[Any]]


@frozen
class KernelTime:
    name: str
    provider: str
    sources: tuple[str, ...]
    ms: float


@frozen
class Session:
    """A loaded model. `run` is what gets timed: NumPy arrays in, NumPy arrays out."""

    version: str
    run: Callable[[Arrays], Arrays]
    kernels: Callable[[Arrays], list[KernelTime]] = lambda feeds: []


@frozen
class Engine:
    """`load(model, threads, scratch)` starts cold: it keeps whatever it would cache in the empty folder `scratch`."""

    name: str
    load: Callable[[Path, int, Path], Session]


def _load_hidet(model: Path, threads: int, scratch: Path) -> Session:
    import hidet

    hidet.option.cache_dir(scratch)
    hidet.option.num_threads(threads)
    compiled = hidet.compile(model)

    def kernels(feeds: Arrays) -> list[KernelTime]:
        steps = zip(compiled.kernels, compiled.time_kernels(feeds), strict=True)
        return [KernelTime(step.name, step.provider, step.sources, ms) for step, ms in steps]

    return Session(hidet.__version__, compiled.run, kernels)


def _load_onnxruntime(model: Path, threads: int, scratch: Path) -> Session:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(str(model), options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return Session(onnxruntime.__version__, lambda feeds: dict(zip(names, session.run(names, feeds), strict=True)))


HIDET = Engine("hidet", _load_hidet)
ONNXRUNTIME = Engine("onnxruntime", _load_onnxruntime)

ENGINES = {engine.name: engine for engine in (HIDET, ONNXRUNTIME)}
