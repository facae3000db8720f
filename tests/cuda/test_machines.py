"""Building where there is no GPU, and running where it is the wrong one or none."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

import hidet
from hidet_cuda.architectures import ARCHITECTURES, find_target
from hidet_cuda.gpu import find_gpu
from tests.cuda_rig import gpu
from tests.support.gpus import compile_for_gpu, spilled_bytes
from tests.support.onnx_models import make_model, randn
from tests.support.processes import Sandbox

SAMPLES = Path(__file__).with_name("samples")
OWN = "sm_{}{}".format(*hidet.cuda.compute_capability())
OTHER = "sm_90" if OWN != "sm_90" else "sm_80"


def test_a_file_is_compiled_with_no_gpu_and_runs_only_on_the_right_one(no_driver):
    weight, x = randn(16, 24), randn(3, 16)
    onnx.save(make_model("float[n, 16] x", "z = MatMul(x, w)\ny = Relu(z)", w=weight), no_driver.folder / "m.onnx")
    np.savez(no_driver.folder / "in.npz", x=x)
    no_driver.hidet("compile", "m.onnx", "-o", "other.hidet", "--device", "cuda", "--arch", OTHER)
    no_driver.hidet("compile", "m.onnx", "-o", "both.hidet", "--device", "cuda", "--arch", f"{OTHER},{OWN}")

    loaded = hidet.load_compiled_graph(no_driver.folder / "both.hidet")
    assert (loaded.arch, loaded.archs) == (OWN, [OTHER, OWN])
    np.testing.assert_allclose(loaded.run({"x": x})["y"], np.maximum(x @ weight, 0), rtol=1e-5, atol=1e-5)
    with pytest.raises(hidet.UnsupportedError, match=f"lacks a GPU that runs {OTHER}: its .* is {OWN}"):
        hidet.load_compiled_graph(no_driver.folder / "other.hidet")

    for command in (
        ("run", "both.hidet", "--inputs", "in.npz", "-o", "out.npz"),
        ("compile", "m.onnx", "-o", "x", "--device", "cuda"),
    ):
        (line,) = no_driver.hidet(*command, status=1).stderr.splitlines()
        assert re.search("this machine lacks an NVIDIA (driver|GPU)", line)
    assert not (no_driver.folder / "out.npz").exists()


def test_with_no_driver_nothing_moves_to_the_cpu_and_vcuda_still_builds(no_driver):
    no_driver.script("""
        import hidet, pytest
        assert (hidet.cuda.available(), hidet.cuda.device_count()) == (False, 0)
        for ask in (lambda: hidet.ones([1], device="cuda"), hidet.cuda.Stream, hidet.cuda.synchronize):
            with pytest.raises(hidet.cuda.CudaError, match="CUDA cannot run here"):
                ask()
        hidet.option.cuda.arch("sm_89")
        x, w = hidet.symbol([2, 16], device="cuda"), hidet.randn([8, 16], device="vcuda")
        compiled = hidet.trace_from(2 * x @ w.transpose(0, 1)).build()
        assert (compiled.arch, hidet.option.cuda.get_arch()) == ("sm_89", "sm_89")
        with pytest.raises(hidet.UnsupportedError, match="built for sm_89, and this machine lacks an NVIDIA"):
            compiled(hidet.ones([2, 16]))
    """)


def test_without_the_extra_only_asking_for_cuda_raises(no_driver):
    (no_driver.site / "cuda").mkdir(parents=True)
    (no_driver.site / "cuda" / "__init__.py").write_text("raise ImportError('not installed')")
    no_driver.script("""
        import sys, warnings, pytest
        warnings.simplefilter("error")
        sys.modules.pop("cuda", None)
        import hidet
        assert hidet.compile(hidet.trace_from(-hidet.symbol([1])))(hidet.ones([1])).tolist() == [-1]
        assert not hidet.cuda.available()
        graph = hidet.trace_from(-hidet.symbol([1], device="cuda"))
        for ask in (lambda: hidet.ones([1]).cuda(), lambda: hidet.compile(graph, device="cuda", arch="sm_80")):
            with pytest.raises(hidet.PluginError, match=r"pip install 'hidet-core\\[cuda\\]'"):
                ask()
    """)
    assert "lacks the `cuda` extra" in no_driver.hidet("doctor").stdout


@pytest.mark.skipif(not gpu.simulated, reason="it sets up the stand-in driver")
def test_a_cubin_runs_on_later_gpus_of_its_generation_with_no_compiler(tmp_path):
    compile_for_gpu(lambda a, b: a @ b, [[256, 64], [64, 256]], "float16", arch="sm_80").save(tmp_path / "m.hidet")
    Sandbox(tmp_path, gpu.environment(arch="sm_89")).script("""
        import sys, hidet
        a, b = hidet.ones([256, 64], "float16", "cuda"), hidet.ones([64, 256], "float16", "cuda")
        assert (hidet.load_compiled_graph("m.hidet")(a, b).cpu().numpy() == 64).all()
        assert not {"cuda.bindings.nvrtc", "hidet_lang.translate", "hidet_cuda.nvrtc"} & set(sys.modules)
    """)


@pytest.mark.parametrize(
    "arch", [pytest.param(x, marks=() if x == "sm_75" else pytest.mark.long) for x in ARCHITECTURES]
)
def test_every_architecture_compiles(arch):
    def layer(x, w):
        return hidet.ops.layer_norm(hidet.ops.attention(x, x.transpose(0, 1), hidet.ops.relu(x @ w)))

    assert spilled_bytes(compile_for_gpu(layer, [[128, 64], [64, 64]], "bfloat16", arch=arch))


def test_options_are_checked():
    with pytest.raises(hidet.HidetValueError, match="unknown CUDA architecture 'sm_13'; expected one of: sm_75"):
        compile_for_gpu(abs, [[1]], arch="sm_13")
    with pytest.raises(hidet.HidetValueError, match="such as 'sm_80'"):
        hidet.option.cuda.arch(80)
    with pytest.raises(hidet.HidetValueError, match="'simt' or 'mma'"):
        hidet.graph.PassContext().set_mma("wmma")
    with hidet.graph.PassContext().set_mma("mma"), pytest.raises(hidet.UnsupportedError, match="from sm_80 on"):
        compile_for_gpu(lambda a: a @ a, [[8, 8]], arch="sm_75")


@pytest.mark.skipif(not gpu.simulated, reason="the sample is for sm_80")
def test_a_file_of_version_1_runs_and_replays():
    """The sample is `relu(take(w, i) @ w)`, where `w` is a float16 matrix of [8, 8] that counts from -30."""
    loaded, w = hidet.load_compiled_graph(SAMPLES / "graph-v1.hidet"), np.arange(-30, 34).reshape(8, 8)
    graph, rows = loaded.cuda_graph(), np.int64([7, 0, 5])
    for run in loaded.run_async, graph.run, graph.run:
        with pytest.raises(hidet.HidetIndexError):
            run([hidet.asarray(rows + 1, device="cuda")])
        (y,) = run([hidet.asarray(rows, device="cuda")])
        np.testing.assert_array_equal(y.cpu().numpy(), np.maximum(w[rows] @ w, 0).astype(np.float16))


def test_the_target_has_the_gpus_own_figures_unless_an_architecture_is_named():
    with mock.patch.object(find_gpu(), "multiprocessors", 7):
        assert (find_target(None).multiprocessors, find_target("sm_90").multiprocessors) == (7, 132)
    assert find_target(None).shared_bytes == find_gpu().shared_bytes
    assert find_target("sm_75").mma(hidet.float16) is None and find_target("sm_90a").mma(hidet.float32).k == 8


def test_a_gemm_is_split_for_the_multiprocessors_that_its_tiles_leave_idle():
    def launches(multiprocessors):
        with mock.patch.object(find_gpu(), "multiprocessors", multiprocessors):
            compiled = compile_for_gpu(lambda a, b: a @ b, [[64, 8192], [8192, 256]], "float16")
        return len(compiled.binary.details["kernels"][0])

    assert (launches(1), launches(100)) == (1, 2)
