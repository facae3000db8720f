"""No command writes over a file that it has read."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from hidet.cli import main

LAYERS = 30  # enough for the whole build to be cached


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = [numpy_helper.from_array(np.full(512, i, np.float32), f"w{i}") for i in range(LAYERS)]
    nodes = [helper.make_node("Max", [f"x{i}", f"w{i}"], [f"x{i + 1}"]) for i in range(LAYERS)]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [512]) for name in ("x0", f"x{LAYERS}"))
    model = helper.make_model(helper.make_graph(nodes, "chain", [x], [y], weights))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.onnx.data")
    np.savez("in.npz", x0=np.zeros(512, np.float32))


def assert_refused(capsys, command, victim):
    before = Path(victim).read_bytes()
    assert main(command.split()) == 1
    assert Path(victim).read_bytes() == before
    [line] = capsys.readouterr().err.splitlines()
    assert "would overwrite the input" in line and victim in line


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("victim", ["m.onnx", "m.onnx.data"])
@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("compile m.onnx -o out", "out"),
        ("run m.onnx --inputs in.npz -o out", "out"),
        ("inspect m.onnx --picture out.svg", "out.svg"),
        ("export-c m.onnx -o .", "model.weights"),
    ],
)
def test_by_any_name(capsys, command, output, victim, link):
    link(victim, output)
    assert_refused(capsys, command, victim)


def test_external_data_when_the_build_comes_from_the_cache(capsys):
    for _ in range(2):
        assert main(["compile", "m.onnx", "-o", "m.hidet"]) == 0  # an earlier result may be replaced
    assert_refused(capsys, "compile m.onnx -o m.onnx.data", "m.onnx.data")
    assert_refused(capsys, "compile m.onnx -o m.onnx", "m.onnx")
    assert_refused(capsys, "run m.hidet --inputs in.npz -o m.hidet", "m.hidet")


@pytest.mark.parametrize("command", ["compile m.onnx -o", "tuning export"])
def test_the_configuration(sandbox, command):
    (config := sandbox.folder / "hidet.toml").write_text("num_threads = 1\n")
    program = f"import hidet.cli; print(hidet.cli.main({command.split()} + ['hidet.toml']))"
    done = sandbox.script(program, HIDET_CONFIG=str(config))
    assert done.stdout == "1\n" and "would overwrite the input" in done.stderr
    assert config.read_text() == "num_threads = 1\n"


def test_a_plugins_command(sandbox):
    plugin = """
        from pathlib import Path
        from hidet_core import Command, hookimpl

        def shout(arguments):
            source, output = map(Path, arguments.files)
            output.write_text(source.read_text().upper())
            return 0

        @hookimpl
        def register_command():
            return [Command("shout", "", lambda parser: parser.add_argument("files", nargs=2), shout)]
    """
    sandbox.install("shout", plugin)
    for name in "ab":
        Path(name).write_text(name)
    done = sandbox.script("from hidet.cli import main; print(main(['shout', 'a', 'a']), main(['shout', 'a', 'b']))")
    assert (done.stdout, Path("a").read_text(), Path("b").read_text()) == ("1 0\n", "a", "A")
