import json
import socket

import onnx
import pytest

from benchmarks.small_transformer import small_transformer
from tests.support.processes import ROOT, Sandbox


@pytest.fixture
def sandbox(tmp_path):
    onnx.save(small_transformer(layers=1, width=32), tmp_path / "tiny.onnx")
    return Sandbox(tmp_path, {"PYTHONPATH": str(ROOT)})


def test_a_file_is_built_cold_checked_and_timed(sandbox):
    arguments = "tiny.onnx", "--shape", "input_ids=2x5", "--seconds", 0, "--rounds", 16, "--threads", 1
    done = sandbox.run("-m", "benchmarks", *arguments, "--kernels", "--json", HIDET_CACHE_DIR="warm")
    assert not (sandbox.folder / "warm").exists()
    (result,) = json.loads(done.stdout)["results"]
    assert result["case"] == "input_ids=2x5 attention_mask=2x5 token_type_ids=2x5"
    own, peer = result["timings"]
    assert (own["engine"], peer["engine"]) == ("hidet", "onnxruntime")
    assert own["error"] <= 1e-4
    assert len(own["rounds_ms"]) == len(peer["rounds_ms"]) == 16
    assert f"hidet runs at {peer['ratio']['median']:.2f} times onnxruntime's speed" in done.stderr
    assert own["kernels"]
    assert all(kernel["name"] in done.stderr for kernel in own["kernels"])


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["minilm", "--rounds", "14"], 2, "at least 15"),
        (["minilm", "--shape", "x=1"], 2, "only to a .onnx file"),
        (["resnet"], 2, "one of: minilm, resnet50"),
        (["tiny.onnx", "--shape", "ids=1x2"], 1, "has no input 'ids'"),
    ],
)
def test_bad_arguments(sandbox, arguments, status, message):
    done = sandbox.run("-m", "benchmarks", *arguments, status=status, HF_HUB_OFFLINE="1")
    assert message in done.stderr
    assert "Traceback" not in done.stderr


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
