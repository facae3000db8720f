from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from hidet.cli import main
from hidet.cli.building import parse_shape

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2
RUN = ["run", "model.onnx", "--inputs", "in.npz", "-o", "out.npz"]


def save_model(element_type=TensorProto.FLOAT):
    x, *outputs = (helper.make_tensor_value_info(name, element_type, ["n", 3]) for name in ("x", "file", "/a/b:0"))
    nodes = [helper.make_node("Relu", ["x"], ["file"]), helper.make_node("Add", ["x", "x"], ["/a/b:0"])]
    onnx.save(helper.make_model(helper.make_graph(nodes, "two", [x], outputs)), "model.onnx")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model()
    np.savez("in.npz", x=X)


def assert_outputs():
    with np.load("out.npz") as outputs:
        assert list(outputs) == ["file", "/a/b:0"]
        np.testing.assert_array_equal(outputs["file"], np.maximum(X, 0), strict=True)
        np.testing.assert_array_equal(outputs["/a/b:0"], X + X, strict=True)


def refusal(capsys, *arguments):
    assert main([*RUN, *arguments]) == 1
    assert not Path("out.npz").exists()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("hidet: error: ")
    return line


@pytest.mark.parametrize("options", [[], ["--shape", "x=2x3", "--device", "cpu"], ["--shape", "x=rows,3"]])
def test_outputs_keep_their_names_and_order(capsys, options):
    assert main([*RUN, *options]) == 0
    assert_outputs()
    assert capsys.readouterr() == ("file: float32[2, 3]\n/a/b:0: float32[2, 3]\n", "")


@pytest.mark.parametrize("x", [np.asfortranarray(X), X.astype(">f4")], ids=["column-major", "big-endian"])
def test_arrays_in_other_layouts(x):
    np.savez_compressed("in.npz", x=x)
    assert main(RUN) == 0
    assert_outputs()


def test_bfloat16_travels_as_float32():
    save_model(TensorProto.BFLOAT16)
    assert main(RUN) == 0
    assert_outputs()


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({"arr_0": X}, "no input 'arr_0'"),
        ({}, "missing input: 'x'"),
        ({"x": X.astype(np.float64)}, "dtype float64, expected float32"),
        ({"x": np.array(["text"])}, "'x' must be an array of float32"),
        ({"x": X[0]}, "rank 1"),
        ({"x": X.T}, "size 2 on axis 1"),
    ],
)
def test_a_wrong_input_is_one_line(capsys, feeds, cause):
    np.savez("in.npz", **feeds)
    assert cause in refusal(capsys)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--inputs", "absent.npz"], "cannot read absent.npz: No such file"),
        (["--inputs", "model.onnx"], "model.onnx is not a whole .npz file"),
        (["-o", "absent/out.npz"], "there is no folder absent"),
        (["--shape", "x=5x3"], "size 2 on axis 0"),
        (["--shape", "y=2x3"], "'y', which is not an input"),
        (["--shape", "x=2x3", "--shape", "x=1x3"], "two shapes"),
        (["--device", "tpu"], "back end for the device 'tpu'"),
        (["--arch", "z80"], "z80"),
    ],
)
def test_a_wrong_option_is_one_line(capsys, options, cause):
    assert cause in refusal(capsys, *options)


def test_a_truncated_or_absent_model_is_one_line(capsys):
    model = Path("model.onnx")
    model.write_bytes(model.read_bytes()[:40])
    assert "model.onnx" in refusal(capsys)
    model.unlink()
    assert "model.onnx" in refusal(capsys)


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("ids=1x128", ("ids", (1, 128))),
        ("ids=batchx128", ("ids", ("batch", 128))),
        ("ids=1xmax_len", ("ids", (1, "max_len"))),
        ("a=b:0=x1, 3", ("a=b:0", ("x1", 3))),
        ("scale=", ("scale", ())),
    ],
)
def test_shapes(text, parsed):
    assert parse_shape(text) == parsed


@pytest.mark.parametrize("text", ["1x128", "x=1x", "x=-1x3", "x=1.5", "x=1,,2"])
def test_a_malformed_shape_is_a_usage_error(capsys, text):
    with pytest.raises(SystemExit) as caught:
        main([*RUN, "--shape", text])
    assert caught.value.code == 2
    assert "expected NAME=1x128" in capsys.readouterr().err
