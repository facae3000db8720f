"""A model file that has been compiled before is not imported again, unless it has changed."""

import shutil
from unittest import mock

import numpy as np
import onnx
import pytest

import hidet
from hidet_onnx import module
from tests.support.onnx_models import make_model, randn, run_reference
from tests.support.processes import Sandbox

FEEDS = {"x": randn(2, 32)}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path):
    with hidet.option.context():
        hidet.option.cache_dir(tmp_path / "cache")
        yield


def save(path, external):
    """Weights of every kind: large, small and literal."""
    lines = [f"_a{i} = MatMul(_h{i}, w{i})  _b{i} = Add(_a{i}, b)  _h{i + 1} = Mul(_b{i}, k)" for i in range(8)]
    weights = {f"w{i}": randn(32, 32) / 6 for i in range(8)} | {"b": randn(32), "k": randn(1)}
    model = make_model("float[n,32] x", "\n".join(["_h0 = Relu(x)", *lines, "y = Relu(_h8)"]), **weights)
    path.with_name("data").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="data", size_threshold=0)


def is_imported(path, **options):
    with mock.patch.object(module, "parse_model", wraps=module.parse_model) as parse:
        compiled = hidet.compile(path, **options)
    np.testing.assert_allclose(compiled.run(FEEDS)["y"], run_reference(path, FEEDS)["y"], rtol=1e-4, atol=1e-7)
    return parse.called


@pytest.mark.parametrize("external", [False, True])
def test_only_a_change_imports_the_model_again(tmp_path, external):
    save(path := tmp_path / "m.onnx", external)
    assert [is_imported(path), is_imported(path)] == [True, False]
    assert is_imported(path, shapes={"x": (2, 32)})
    save(path, external)
    assert [is_imported(path), is_imported(path)] == [True, False]
    shutil.rmtree(tmp_path / "cache/v1/builds")
    assert [is_imported(path), is_imported(path)] == [True, False]


def test_missing_external_data_is_still_named(tmp_path):
    save(path := tmp_path / "m.onnx", external=True)
    hidet.compile(path)
    (tmp_path / "data").unlink()
    with pytest.raises(hidet.HidetValueError, match="is missing"):
        hidet.compile(path)


def test_a_compiled_model_outlives_its_file(tmp_path):
    save(path := tmp_path / "m.onnx", external=False)
    expected, graphs = run_reference(path, FEEDS)["y"], [hidet.compile(path), hidet.compile(path)]
    path.write_bytes(b"")
    for compiled in graphs:
        np.testing.assert_allclose(compiled.run(FEEDS)["y"], expected, rtol=1e-4, atol=1e-7)


PEAK = """
import hidet

def megabytes(field):
    return int(open("/proc/self/status").read().split(field)[1].split()[0]) >> 10

hidet.compile("small.onnx")
before = megabytes("VmRSS:")
compiled = hidet.compile("large.onnx")
print(megabytes("VmHWM:") - before, megabytes("VmRSS:") - before)
"""


@pytest.mark.parametrize("external", [False, True])
def test_a_build_holds_the_weights_once(tmp_path, external):
    lines = ["_h0 = Gather(table, x)", *(f"_h{i + 1} = MatMul(_h{i}, w{i})" for i in range(24)), "y = Relu(_h24)"]
    weights = {f"w{i}": np.full((1024, 1024), i, np.float32) for i in range(24)} | {"table": randn(8192, 1024)}
    model = make_model("int64[n] x", "\n".join(lines), **weights)  # 128 MB
    onnx.save(model, tmp_path / "large.onnx", save_as_external_data=external)
    save(tmp_path / "small.onnx", external=False)
    sandbox = Sandbox(tmp_path, {"HIDET_CACHE_DIR": str(tmp_path / "cache")})
    for _ in "cold", "warm":
        assert max(map(int, sandbox.script(PEAK).stdout.split())) < 1.35 * 128
