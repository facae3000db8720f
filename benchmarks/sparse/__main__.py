"""Time sparse convolution, kernel maps included: against spconv, on two threads, and on ten times the points."""

import importlib.util
import statistics
import tempfile
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from attrs import evolve, frozen

import hidet
from benchmarks.comparison import MIN_ROUNDS, TOLERANCE, Ratio, relative_error
from benchmarks.engines import Arrays, Engine, Job
from benchmarks.errors import BenchmarkError
from benchmarks.program import at_least, run_program
from benchmarks.sparse import scans
from benchmarks.sparse.engines import COMPILED, MODULES, SPCONV
from benchmarks.sparse.networks import network
from benchmarks.worker import Worker
from hidet_sparse import SparseTensor
from hidet_tuning import interleaved

NETWORKS = {"layer": ("One layer, 64 to 64 channels, size 3", 64), "unet": ("SparseResUNet42", 4)}
_COPIES = 10
_SECONDS = 0.1


@frozen
class Entry:
    engine: Engine
    threads: int = 1
    copies: int = 1

    @property
    def name(self) -> str:
        points = f", {self.copies}x the points" if self.copies > 1 else ""
        return f"{self.engine.name}, {self.threads} thread{'s' * (self.threads > 1)}{points}"


def _entries(name: str, everything: bool) -> list[Entry]:
    """The first is the reference. spconv has only one thread, since on two its answers are wrong."""
    peers = [Entry(SPCONV)] if importlib.util.find_spec("spconv") else []
    large = [Entry(COMPILED, copies=_COPIES)] if everything or name == "layer" else []
    return [*peers, Entry(MODULES), Entry(COMPILED), Entry(COMPILED, threads=2), *large]


def _benchmark(name: str, coordinates: Any, entries: Sequence[Entry], rounds: int) -> dict[Entry, list[float]]:
    features = np.random.default_rng(0).standard_normal((len(coordinates), NETWORKS[name][1]), np.float32)
    workers: dict[Worker, Arrays] = {}
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hidet-benchmark-")), "network.hidet")
        hidet.compile(network(name), (SparseTensor(torch.tensor(features), torch.tensor(coordinates)),)).save(path)
        reference = None
        for entry in entries:
            copies = scans.side_by_side(coordinates, entry.copies)
            feeds = {"features": np.tile(features, (entry.copies, 1)), "coordinates": copies}
            worker = stack.enter_context(Worker(evolve(entry.engine, name=entry.name)))
            job = Job(path, entry.threads, worker.scratch, module=partial(network, name))
            version = worker.ask("start", worker.engine, job, feeds).version
            answer = worker.ask("run", feeds)
            reference = answer["y"] if reference is None else reference
            error = relative_error(answer, {"y": np.tile(reference, (entry.copies, 1))})
            if not error <= TOLERANCE:
                raise BenchmarkError(f"{entry.name} differs from {entries[0].name} by {error:.1e}")
            print(f"  {entry.name}: version {version}, relative error {error:.1e}", flush=True)
            workers[worker] = feeds
        times = interleaved(lambda worker: worker.ask("time", workers[worker], _SECONDS), list(workers), rounds)
    return dict(zip(entries, times, strict=True))


def _report(times: dict[Entry, list[float]]) -> None:
    for entry, rounds in times.items():
        print(f"  {entry.name:<40}{statistics.median(rounds):10.1f} ms")
    for label, own, other in [
        ("compiled, speed over spconv", Entry(COMPILED), Entry(SPCONV)),
        ("modules, speed over spconv", Entry(MODULES), Entry(SPCONV)),
        ("two threads, speed over one", Entry(COMPILED, threads=2), Entry(COMPILED)),
        (f"{_COPIES}x the points, time over 1x", Entry(COMPILED), Entry(COMPILED, copies=_COPIES)),
    ]:
        if own in times and other in times:
            ratio = Ratio.of(times[own], times[other])
            quartiles = f"{ratio.lower_quartile:.2f} to {ratio.upper_quartile:.2f}"
            print(f"  {label:<40}{ratio.median:10.2f}x  (quartiles {quartiles})", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="python -m benchmarks.sparse", description=__doc__)
    parser.add_argument("ply", nargs="?", type=Path, help="a point cloud; without one, a simulated lidar scan")
    parser.add_argument("--voxel", type=float, default=0.05, help="a voxel's side, in the file's units (%(default)s)")
    parser.add_argument("--only", choices=NETWORKS, help="one of the networks")
    parser.add_argument("--rounds", type=at_least(MIN_ROUNDS), default=MIN_ROUNDS, help="at least %(default)s")
    parser.add_argument("--large-unet", action="store_true", help="give the U-Net ten times the points too; it is slow")
    options = parser.parse_args(arguments)
    if not options.voxel > 0:
        parser.error("--voxel must be positive")
    points = scans.read_ply(options.ply) if options.ply else scans.synthetic_scan()
    coordinates = scans.voxels(points, options.voxel)
    print(f"{options.ply or 'A simulated scan'}: {len(points):,} points, {len(coordinates):,} voxels")
    if not importlib.util.find_spec("spconv"):
        print("spconv is not installed, so there is no peer: pip install spconv")
    for name in [options.only] if options.only else NETWORKS:
        print(f"\n{NETWORKS[name][0]}: medians of {options.rounds} interleaved rounds", flush=True)
        _report(_benchmark(name, coordinates, _entries(name, options.large_unet), options.rounds))


if __name__ == "__main__":
    run_program(main)
