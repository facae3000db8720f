"""On the real library."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import hidet
from benchmarks.comparison import relative_error
from benchmarks.engines import ONNXRUNTIME
from benchmarks.models import MINILM, RESNET50, tokens
from benchmarks.small_transformer import VOCABULARY, small_transformer
from hidet import ops
from hidet_onednn.library import SETTING, load
from tests.support.graphs import trace, weight
from tests.support.manual import run_blocks, write_model
from tests.support.onnx_models import make_model, randn, run_reference
from tests.support.processes import Sandbox


@pytest.fixture
def dnnl():
    try:
        return load()
    except hidet.UnsupportedError as error:
        pytest.skip(str(error))


def offloaded(compiled):
    return [step.name.removeprefix("onednn.") for step in compiled.kernels if step.provider == "onednn"]


def assert_like_ours(program, *shapes):
    """At two values of the free sizes. It gives the build that uses the library."""
    graph = trace(program, *shapes)
    compiled = hidet.compile(graph, libraries=["onednn"])
    for size in 3, 1:
        inputs = [hidet.asarray(randn(*(n if isinstance(n, int) else size for n in shape))) for shape in shapes]
        for found, expected in zip(compiled.run_async(inputs), graph.forward(inputs), strict=True):
            np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-4, atol=1e-4)
    return compiled


def test_convolutions(dnnl):
    w, depthwise, grouped, bias = weight(6, 4, 3, 3), weight(4, 1, 3, 3), weight(6, 2, 2, 3), weight(6, 1, 1)
    along, deep = weight(5, 4, 3), weight(3, 4, 2, 2, 2)

    def program(x, residual, given, line, volume):
        return [
            ops.relu(ops.conv2d(x, w, padding=1) + bias + residual),
            ops.relu6(ops.conv2d(x, depthwise, stride=2, groups=4)),
            ops.silu(ops.conv2d(x, grouped, dilations=[2, 1], padding=[0, 1, 2, 0], groups=2) + bias),
            ops.conv2d(x, given),
            ops.conv1d(line, along, stride=2),
            ops.conv3d(volume, deep),
        ]

    compiled = assert_like_ours(program, ["n", 4, 7, 5], ["n", 6, 7, 5], [2, 4, 1, 2], ["n", 4, 9], [1, 4, 3, 4, 3])
    assert sorted(offloaded(compiled)) == ["conv"] * 3 + ["conv_bias_add_relu", "conv_bias_silu", "conv_relu6"]


def test_products_and_softmax(dnnl):
    weights, bias = [weight(5, 7 + i) for i in range(3)], weight(7)

    def program(x, y, z, residual, other):
        return [
            ops.gelu(x @ weights[0] + bias),
            ops.gelu(y @ weights[1], approximate=True),
            z @ weights[2] + residual,
            ops.softmax(x @ other, 1),
            ops.logsoftmax(x, -1),
        ]

    compiled = assert_like_ours(program, [2, "n", 5], ["n", 5], ["n", 5], ["n", 9], [3, 1, 5, 4])
    assert sorted(offloaded(compiled)) == [
        *("log_softmax", "matmul", "matmul_add", "matmul_bias_gelu", "matmul_gelu", "softmax")
    ]


def test_what_it_cannot_run_stays_with_us_and_says_why(dnnl):
    w = weight(5, 7)

    def program(x, row):
        return [ops.softmax(x.astype("float64"), -1), x @ w + row]

    compiled = assert_like_ours(program, ["n", 5], [1, 7])
    assert offloaded(compiled) == ["matmul"]
    reasons = {each.composite: each.reason for each in compiled.declined}
    assert "one type, of float32" in reasons["onednn.softmax"] and "is broadcast" in reasons["onednn.matmul_add"]


@pytest.fixture(scope="module")
def transformer():
    return small_transformer(layers=1, width=32)


def test_a_saved_transformer_serves_threads_at_different_sizes(dnnl, transformer, tmp_path):
    hidet.compile(transformer, libraries=["onednn"]).save(tmp_path / "model.hidet")
    compiled = hidet.load_compiled_graph(tmp_path / "model.hidet")
    assert len(offloaded(compiled)) >= 3
    runs = [tokens([3 + i, 2], VOCABULARY) for i in range(6)]
    expected = [run_reference(transformer, feeds) for feeds in runs]
    with ThreadPoolExecutor(4) as pool:
        assert max(map(relative_error, pool.map(compiled.run, runs * 8), expected * 8)) <= 1e-4


def test_a_forked_child_can_run(dnnl, tmp_path):
    Sandbox(tmp_path).script("""
        import os, signal, hidet, numpy as np
        a, w = np.random.randn(2, 300, 300).astype(np.float32)
        graph = hidet.trace_from(hidet.ops.abs(hidet.symbol([300, 300]) @ hidet.asarray(w)))
        compiled = hidet.compile(graph, libraries=["onednn"])
        before = compiled(a).numpy()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(int(not np.array_equal(compiled(a).numpy(), before)))
        assert os.waitpid(child, 0)[1] == 0 and np.array_equal(compiled(a).numpy(), before)
    """)


def test_measured_placement_accounts_for_every_match(dnnl, tmp_path, monkeypatch):
    monkeypatch.setattr("hidet_tuning.placement._SECONDS_A_COMPARISON", 0.2)
    model = make_model("float[8,16] x", "_h = MatMul(x, w) y = Softmax(_h)", w=randn(16, 24))
    with hidet.option.context():
        hidet.option.tuning_budget(0.01)
        compiled = hidet.compile(model, libraries=["onednn"], space=1)
    assert relative_error(compiled.run(feeds := {"x": randn(8, 16)}), run_reference(model, feeds)) <= 1e-4
    ours = [each.composite.removeprefix("onednn.") for each in compiled.declined if "ms against" in each.reason]
    assert sorted(ours + offloaded(compiled)) == ["matmul", "softmax"]


def test_the_command_line_shows_who_runs_each_step(dnnl, tmp_path):
    onnx.save(make_model("float[2,4] x", "_h = MatMul(x, w) y = Abs(_h)", w=randn(4, 3)), tmp_path / "model.onnx")
    report = json.loads(Sandbox(tmp_path).hidet("inspect", "model.onnx", "--library", "onednn", "--json").stdout)
    assert report["kernels"][0]["provider"] == "onednn" != report["kernels"][1]["provider"]


def test_a_missing_library_is_named_when_it_is_asked_for_and_not_before(tmp_path):
    source = """
        import hidet
        graph = hidet.trace_from(hidet.ops.softmax(hidet.symbol([2, 3])))
        hidet.compile(hidet.graph.optimize(graph)), hidet.graph.partition(graph, ["onednn"])
        print("so far")
        hidet.compile(graph, libraries=["onednn"])
    """
    done = Sandbox(tmp_path).script(source, status=1, **{SETTING: str(tmp_path / "absent.so")})
    assert done.stdout == "so far\n"
    assert all(word in done.stderr.splitlines()[-1] for word in ("oneDNN", "absent.so", "apt install libdnnl-dev"))


@pytest.mark.long
@pytest.mark.parametrize("model", [RESNET50, MINILM], ids=lambda model: model.name)
def test_a_real_model(dnnl, model, tmp_path):
    compiled = hidet.compile(path := model.locate(), libraries=["onednn"])
    assert len(offloaded(compiled)) >= 24
    reference = ONNXRUNTIME.load(path, 1, tmp_path)
    for feeds in model.cases(2).values():
        assert relative_error(compiled.run(feeds), reference.run(feeds)) <= 1e-4


@pytest.mark.long
def test_the_example_of_the_libraries_page(dnnl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids, expected = write_model()
    (scope,) = run_blocks("libraries")
    compiled = scope["compiled"]
    np.testing.assert_allclose(compiled.run({"input_ids": ids})["y"], expected, atol=1e-4)
    assert offloaded(compiled) + [each.composite.removeprefix("onednn.") for each in compiled.declined] == ["matmul"]
