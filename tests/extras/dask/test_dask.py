"""Tuning on real Dask clusters, on the loopback interface. Each worker has its own cache and temporary folder."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from distributed import LocalCluster

import hidet
from benchmarks.models import tokens
from benchmarks.small_transformer import VOCABULARY, small_transformer
from hidet import ops
from hidet.cli import main
from hidet_core import BuildError, HidetValueError, PluginWarning, option, symbol, trace_from
from hidet_dask import pool
from hidet_tuning.process import TrialProcess
from tests.support.processes import Sandbox
from tests.support.tuning import double, doubling, knobs_of

NO_DASHBOARD = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
HANGS, CRASHES = {"spin": 1 << 50}, {"spin": 0, "stray": 1 << 44}


class Cluster:
    def __init__(self, folder, stack):
        self.folder, self._stack, self.workers = folder, stack, {}
        options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "scheduler_kwargs": NO_DASHBOARD}
        self.dask = stack.enter_context(LocalCluster(n_workers=0, **options))
        self.address = self.dask.scheduler_address

    def start(self, *flags, **workers):
        """Each keyword is a worker's name, with its environment."""
        command = [sys.executable, "-m", "distributed.cli.dask_worker", self.address, "--nthreads", "1"]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command += ["--preload", str(Path(__file__).with_name("preload.py")), *(flags or ["--no-nanny"])]
        for name, own in workers.items():
            (home := self.folder / name).mkdir()
            places = {"HIDET_CACHE_DIR": str(home / "cache"), "TMPDIR": str(home), "CLUSTER_FOLDER": str(self.folder)}
            environment = os.environ | places | {"WORKER": name} | own
            self.workers[name] = process = subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL)
            self._stack.callback(self._stop, process)
        self.dask.wait_for_workers(len(self.workers), timeout=300)

    @staticmethod
    def _stop(process):
        with suppress(psutil.NoSuchProcess):
            for each in [process, *psutil.Process(process.pid).children(recursive=True)] * (process.poll() is None):
                each.kill()
        process.wait()

    def trials(self):
        return [json.loads(line) for line in (self.folder / "trials").read_text().splitlines()]

    def overlaps(self):
        """The pairs of workers that have measured at one time."""
        trials = self.trials()
        pairs = [(a, b) for a in trials for b in trials if a is not b and a["start"] <= b["start"] < a["end"]]
        return {frozenset([a["worker"], b["worker"]]) for a, b in pairs}


@pytest.fixture
def cluster(tmp_path):
    with ExitStack() as stack, option.context():
        cluster = Cluster(tmp_path, stack)
        option.executor("dask")
        option.scheduler(cluster.address)
        yield cluster


def test_a_model_is_tuned_though_a_worker_and_candidates_die(offer, cluster, tmp_path, monkeypatch):
    cluster.start(a={"MACHINE": "a"}, b={"MACHINE": "b"})
    processes = [psutil.Process(), *(psutil.Process(each.pid) for each in cluster.workers.values())]
    ports = [port for each in processes for port in each.net_connections() if port.status == psutil.CONN_LISTEN]
    assert {port.laddr.ip for port in ports} == {"127.0.0.1"}
    (tmp_path / "kill-at-1").write_text("once")
    offer({"spin": 1}, CRASHES, HANGS, {"spin": 500})
    x, weight = symbol([7]), hidet.randn([1 << 19])  # large enough to be scattered
    graph = trace_from(ops.take(weight, double(x).astype("int64")), [x])

    with pytest.warns(PluginWarning) as caught:
        tuned = graph.build(space=1)
    reasons = sorted(str(each.message).rpartition("tuning: ")[2] for each in caught if each.category is PluginWarning)
    assert reasons == ["it crashes (Segmentation fault)", "it hangs"]
    assert sorted(each.poll() is None for each in cluster.workers.values()) == [False, True]
    assert {"spin": 1} in knobs_of(tuned)
    values = np.arange(7, dtype=np.float32)
    assert tuned(values).tolist() == graph.build()(values).tolist()

    # The workers compiled, and measured their own copies, of which the survivor has kept none.
    assert all(Path(trial["file"]).is_relative_to(tmp_path / trial["worker"]) for trial in cluster.trials())
    (survivor,) = (name for name, each in cluster.workers.items() if each.poll() is None)
    assert list((tmp_path / survivor).glob("cache/v1/kernels/*")) and not list((tmp_path / survivor).glob("hidet-*"))

    assert main(["tuning", "export", str(tmp_path / "team")]) == 0
    monkeypatch.setattr("hidet_tuning.records._folder", lambda: tmp_path / "elsewhere")
    assert main(["tuning", "merge", str(tmp_path / "team")]) == 0
    option.executor("local")
    option.scheduler(None)
    monkeypatch.setattr(TrialProcess, "run", None)
    with pytest.warns(PluginWarning):
        assert graph.build(space=1).kernels == tuned.kernels


@pytest.mark.parametrize("listens", [False, pytest.param(True, marks=pytest.mark.long)], ids=["refuses", "is silent"])
def test_an_unreachable_scheduler_is_an_error_within_seconds(listens, tmp_path, capsys):
    doubling = trace_from(ops.exp(symbol([7])))
    doubling.save(model := str(tmp_path / "model"))
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if listens:
            ours.listen()
        address, start = f"tcp://127.0.0.1:{ours.getsockname()[1]}", time.monotonic()
        options = "--space", "2", "--executor", "dask", "--scheduler", address
        assert main(["compile", model, "-o", str(tmp_path / "out"), *options]) == 1
    assert time.monotonic() - start < 20
    assert capsys.readouterr().err.startswith(f"hidet: error: cannot reach the Dask scheduler at {address}: ")


def test_a_missing_or_malformed_address_is_an_error():
    with option.context():
        option.executor("dask")
        with pytest.raises(HidetValueError, match="needs the address of a scheduler"):
            doubling().build(space=1)
        option.scheduler("pigeon://127.0.0.1")
        with pytest.raises(BuildError, match=r"cannot reach the Dask scheduler at pigeon.*unknown address scheme"):
            doubling().build(space=1)


@pytest.mark.long
def test_each_device_of_the_right_hardware_measures_one_thing_at_a_time(offer, cluster):
    with pytest.raises(BuildError, match=r"the executor 'dask' has no worker$"):
        doubling().build(space=1)
    cluster.start(other={"MACHINE": "other", "PROCESSOR": "Z80"})
    with pytest.raises(BuildError, match=r"no worker that can tune .*127\.0\.0\.1.*its processor is Z80"):
        doubling().build(space=1)
    cluster.start(a1={"MACHINE": "a"}, a2={"MACHINE": "a"}, b={"MACHINE": "b"})
    offer(*({"spin": spin} for spin in range(1, 25)))
    doubling().build(space=1)
    assert len(cluster.trials()) == 25 and "other" not in {trial["worker"] for trial in cluster.trials()}
    assert cluster.overlaps() and all(len(pair) == 2 and "b" in pair for pair in cluster.overlaps())


@pytest.mark.long
def test_a_candidate_that_takes_its_workers_down_costs_only_itself(offer, cluster, tmp_path):
    cluster.start("--nanny", a={})
    (tmp_path / "kill-at-2").write_text("always")
    offer({"spin": 2}, {"spin": 1})
    with pytest.warns(PluginWarning, match="spin=2.* the workers .* were lost over it"):
        assert knobs_of(doubling().build(space=1)) == [{"spin": 1}]


@pytest.mark.long
@pytest.mark.parametrize("lost", ["worker", "scheduler"])
def test_losing_the_whole_cluster_is_an_error_that_blames_no_candidate(offer, cluster, tmp_path, monkeypatch, lost):
    cluster.start(a={})
    offer({"spin": 2}, {"spin": 1})
    measure = pool.RemotePool.measure

    def then_lose(self, trial):
        result = measure(self, trial)
        cluster.workers["a"].kill() if lost == "worker" else cluster.dask.close()
        return result

    monkeypatch.setattr(pool.RemotePool, "measure", then_lose)
    monkeypatch.setattr(pool, "_RESTART_SECONDS", 1)
    with pytest.raises(BuildError, match="the last was lost" if lost == "worker" else "scheduler at .* is lost"):
        doubling().build(space=1)
    assert [json.loads(path.read_text())["result"]["fault"] for path in tmp_path.glob("tuning/*.json")] == [None]


@pytest.mark.long
def test_a_team_tunes_a_transformer_once_from_the_command_line(cluster, tmp_path):
    cluster.start(a={"MACHINE": "a"}, b={"MACHINE": "b"})
    onnx.save(small_transformer(layers=1, width=32), tmp_path / "model.onnx")
    one, another = (Sandbox(tmp_path, {"HIDET_CACHE_DIR": name, "PYTHONHASHSEED": name}) for name in "12")
    build = "compile", "model.onnx", "--space", 2, "--budget", 40, "--typical", "batch=2,length=16"

    assert one.hidet(*build, "-o", "first", "--executor", "dask", "--scheduler", cluster.address).stderr == ""
    assert {trial["worker"] for trial in cluster.trials()} == {"a", "b"}
    one.hidet("tuning", "export", "team")
    another.hidet("tuning", "merge", "team")
    records, trials = sorted(tmp_path.glob("2/tuning/*.json")), cluster.trials()
    another.hidet(*build, "-o", "second")
    another.hidet(*build, "-o", "third", HIDET_EXECUTOR="dask", HIDET_SCHEDULER=cluster.address)
    assert sorted(tmp_path.glob("2/tuning/*.json")) == records and cluster.trials() == trials

    first, *others = (hidet.load_compiled_graph(tmp_path / name) for name in ("first", "second", "third"))
    assert all(knobs_of(other) == knobs_of(first) for other in others)
    feeds = tokens([16, 9], VOCABULARY)
    for name, expected in hidet.compile(tmp_path / "model.onnx").run(feeds).items():
        np.testing.assert_allclose(first.run(feeds)[name], expected, rtol=1e-5, atol=1e-5)
