"""The package as users get it: installed into a new environment with no torch, and used far from the checkout."""

import shutil
import subprocess
import venv
import zipfile

import numpy as np
import onnx
import pytest

import hidet
from benchmarks.comparison import TOLERANCE, relative_error
from benchmarks.engines import ONNXRUNTIME
from benchmarks.models import MINILM, RESNET50, tokens
from benchmarks.small_transformer import VOCABULARY, small_transformer
from tests.support.processes import ROOT, Sandbox

PACKAGES = [ROOT / "hidet_core", *(marker.parent for marker in ROOT.glob("plugins/*/__init__.py"))]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the source distribution, which checks that too."""
    folder = tmp_path_factory.mktemp("dist")
    Sandbox(folder).run("-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    (path,) = folder.glob("*.whl")
    return path


def install(requirement, folder):
    venv.create(folder / "venv", symlinks=True)
    python = str(folder / "venv/bin/python")
    Sandbox(folder).run("-m", "pip", "--python", python, "install", "--no-compile", requirement)
    return Sandbox(folder, {"HIDET_CACHE_DIR": str(folder / "cache")}, python)


def install_and_run_a_model(requirement, folder):
    user = install(requirement, folder)
    done = user.script("import hidet, importlib.util as u; print(hidet.__file__, u.find_spec('torch'), sep='\\n')")
    location, torch = done.stdout.splitlines()
    assert location.startswith(str(folder / "venv"))
    assert torch == "None"

    feeds = tokens([11, 6], VOCABULARY)
    onnx.save(small_transformer(layers=1, width=32), folder / "model.onnx")
    np.savez(folder / "in.npz", **feeds)
    user.run(folder / "venv/bin/hidet", "doctor")
    user.run(folder / "venv/bin/hidet", "new-plugin", "mine", "--kind", "rewrite")
    assert (folder / "mine/mine.py").is_file()
    assert user.run(folder / "venv/bin/hidet", "run", "model.onnx", "--inputs", "in.npz", "-o", "out.npz").stderr == ""
    expected = ONNXRUNTIME.load(folder / "model.onnx", 1, folder).run(feeds)
    assert relative_error(dict(np.load(folder / "out.npz")), expected) <= TOLERANCE


def test_the_wheel_holds_every_file_of_the_packages_and_nothing_else(wheel):
    files = {
        path.relative_to(package.parent).as_posix()
        for package in PACKAGES
        for path in package.rglob("*")
        if path.is_file() and (path.suffix in (".py", ".c", ".h", ".cuh") or path.name == "py.typed")
    }
    examples = [path for path in ROOT.glob("examples/plugins/*/*") if path.is_file()]
    files |= {f"hidet/templates/{path.parent.name}/{path.name}" for path in examples}
    assert {".c", ".h"} <= {name[-2:] for name in files}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files


def test_the_wheel_runs_a_model(wheel, tmp_path):
    install_and_run_a_model(f"hidet-core[onnx] @ {wheel.as_uri()}", tmp_path)


@pytest.mark.long
def test_installing_from_git_runs_a_model(tmp_path):
    """The repository is a snapshot of the working tree, so the test sees changes that are not committed yet."""
    repository = tmp_path / "repository"
    for name in "hidet_core", "plugins", "examples":
        shutil.copytree(ROOT / name, repository / name)
    for name in "pyproject.toml", "README.md", ".gitignore":
        shutil.copy(ROOT / name, repository)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in ["init"], ["add", "."], ["commit", "-m", "Snapshot"]:
        subprocess.run([*git, *arguments], cwd=repository, check=True)
    (tmp_path / "user").mkdir()
    # The pip that Python 3.11 ships refuses a file URL with no host.
    install_and_run_a_model(f"hidet-core[onnx] @ git+file://localhost{repository}", tmp_path / "user")


@pytest.mark.long
def test_saved_models_run_with_only_the_base_dependencies_and_no_compiler(wheel, tmp_path):
    user = install(wheel, tmp_path)
    user.env |= {"PATH": str(tmp_path / "venv/bin"), "CC": ""}
    user.script("""
        import importlib.util, shutil
        assert not any(map(importlib.util.find_spec, ["onnx", "onnxruntime", "torch"]))
        assert not any(map(shutil.which, ["cc", "gcc", "clang"]))
    """)
    for model in MINILM, RESNET50:
        hidet.compile(path := model.locate()).save(tmp_path / "model.hidet")
        reference = ONNXRUNTIME.load(path, 1, tmp_path)
        for feeds in model.cases().values():
            np.savez(tmp_path / "in.npz", **feeds)
            assert user.hidet("run", "model.hidet", "--inputs", "in.npz", "-o", "out.npz").stderr == ""
            assert relative_error(dict(np.load(tmp_path / "out.npz")), reference.run(feeds)) <= TOLERANCE
    assert not (tmp_path / "cache").exists()
