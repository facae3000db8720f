import json
import socket

import onnx
import pytest
from attrs import evolve

from benchmarks.__main__ import main
from benchmarks.engines import ENGINES, ONNXRUNTIME
from benchmarks.errors import BenchmarkError, DownloadError
from benchmarks.models import MODELS
from benchmarks.small_transformer import small_transformer
from tests.support.processes import ROOT, Sandbox


@pytest.fixture
def sandbox(tmp_path):
    onnx.save(small_transformer(layers=1, width=32), tmp_path / "tiny.onnx")
    return Sandbox(tmp_path, {"PYTHONPATH": str(ROOT)})


@pytest.mark.long
def test_a_file_is_built_cold_checked_and_timed(sandbox):
    arguments = "tiny.onnx", "--shape", "input_ids=2x5", "--seconds", 0, "--rounds", 16, "--threads", 1
    options = "--engines", "hidet,onnxruntime", "--kernels", "--json"
    done = sandbox.run("-m", "benchmarks", *arguments, *options, HIDET_CACHE_DIR="warm")
    assert not (sandbox.folder / "warm").exists()
    (result,) = json.loads(done.stdout)["results"]
    assert result["case"] == "input_ids=2x5 attention_mask=2x5 token_type_ids=2x5"
    own, peer = result["timings"]
    assert (own["engine"], peer["engine"]) == ("hidet", "onnxruntime")
    assert own["error"] <= 1e-4
    assert len(own["rounds_ms"]) == len(peer["rounds_ms"]) == 16
    (comparison,) = result["comparisons"]
    assert f"hidet runs at {comparison['ratio']['median']:.2f} times onnxruntime's speed" in done.stderr
    share = result["flops"] / (own["median_ms"] / 1e3) / (result["ceilings"]["gflops"] * 1e9)
    assert share > 0
    assert f"{share:.0%} of peak" in done.stderr
    starts = [(start["kind"], start["ran_programs"]) for start in result["starts"] if start["engine"] == "hidet"]
    assert starts == [("cold", True), ("warm", False), ("file", False)]
    assert own["kernels"]
    assert all(kernel["name"] in done.stderr for kernel in own["kernels"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("minilm --rounds 14", "at least 15"),
        ("minilm --shape x=1", "only to a .onnx file"),
        ("resnet", "one of: resnet18, resnet50"),
        ("minilm:64", "its cases are: 1x16 tokens, 1x128 tokens"),
        ("--engines hidet,tvm", "two or more of hidet,"),
        ("tiny.onnx --engines hidet,eager", "eager needs a torch module"),
        ("tiny.onnx --batch 8", "only to a named model"),
    ],
)
@pytest.mark.long
def test_bad_arguments(sandbox, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(sandbox.folder)
    monkeypatch.setattr("sys.argv", ["benchmarks", *arguments.split()])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert message in capsys.readouterr().err


@pytest.mark.long
def test_an_error_has_no_traceback(sandbox):
    done = sandbox.run("-m", "benchmarks", "tiny.onnx", "--shape", "ids=1x2", status=1)
    assert done.stderr.startswith("error: tiny.onnx has no input 'ids'")


@pytest.mark.long
def test_a_failed_case_is_reported_and_the_rest_still_run(tmp_path, monkeypatch, capsys):
    def offline():
        raise DownloadError("no network")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(MODELS, "bert", evolve(MODELS["bert"], locate=offline))
    monkeypatch.setitem(ENGINES, "clone", evolve(ONNXRUNTIME, name="clone"))
    options = ["--engines", "clone,onnxruntime", "--seconds", "0", "--batch", "3", "--json"]
    monkeypatch.setattr("sys.argv", ["benchmarks", "bert", "relu", *options])
    with pytest.raises(BenchmarkError, match="no result for bert, 3x128 tokens"):
        main()
    printed = capsys.readouterr()
    assert "bert, 3x128 tokens: no network" in printed.err
    assert [(result["model"], result["case"]) for result in json.loads(printed.out)["results"]] == [("relu", "3x16")]


def test_offline_the_demo_says_so_and_builds_its_own_model(sandbox):
    with socket.socket() as closed:  # bound, so nobody else has the port, but refusing connections
        closed.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HOME": str(sandbox.folder / "hub"),
            "HF_HUB_CACHE": str(sandbox.folder / "hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "no_proxy": "127.0.0.1",
        }
        done = sandbox.run("-m", "benchmarks.demo", "--seconds", 0, **hub)
    assert done.stdout.startswith("Offline: cannot fetch Xenova/all-MiniLM-L6-v2")
    assert "Retrying" not in done.stderr
    assert "a small transformer, 128 tokens" in done.stdout
    assert "times onnxruntime's speed" in done.stdout
