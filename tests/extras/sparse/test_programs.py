"""The benchmark, the manual's examples, and the cost of having the plugin installed."""

import re
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.errors import BenchmarkError
from benchmarks.sparse import scans
from tests.support.processes import ROOT

POINTS = np.array([[0.26, -1.0, 3.0], [0.0, 0.5, 2.0], [0.27, -0.99, 3.01]], np.float32)


def write_ply(path, points, encoding="binary_little_endian"):
    columns = "".join(f"property float {name}\n" for name in ("intensity", "x", "y", "z"))
    header = f"ply\nformat {encoding} 1.0\nelement vertex {len(points)}\n{columns}element face 0\nend_header\n"
    rows = np.pad(points, [(0, 0), (1, 0)]).astype(">f4" if "big" in encoding else "<f4")
    text = "".join(" ".join(map(str, row)) + "\n" for row in rows)
    path.write_bytes(header.encode() + (text.encode() if encoding == "ascii" else rows.tobytes()))
    return path


def python(*arguments, cwd=ROOT):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_a_ply_file_becomes_voxels_in_the_order_of_the_scan(tmp_path, encoding):
    points = scans.read_ply(write_ply(tmp_path / "scan.ply", POINTS, encoding))
    np.testing.assert_array_equal(points, POINTS)
    assert scans.voxels(points, 0.25).tolist() == [[1, 12, 12], [0, 18, 8]]


def test_a_file_that_is_no_ply_is_named(tmp_path):
    (tmp_path / "scan.ply").write_text("hello")
    with pytest.raises(BenchmarkError, match=r"scan\.ply"):
        scans.read_ply(tmp_path / "scan.ply")


@pytest.mark.long
def test_the_hooks_load_no_torch():
    code = "import sys, hidet_sparse.plugin as p; p.register_schedule(); print(p.register_frontend()[0].accepts(''))"
    assert python("-c", code + "; print('torch' in sys.modules)").split() == ["False", "False"]


@pytest.mark.long
def test_the_benchmark_runs():
    report = python("-m", "benchmarks.sparse", "--only", "layer", "--voxel", "0.5")
    assert all(re.search(label + r".* \d+\.\d+x", report) for label in ("two threads, speed", "10x the points, time"))


@pytest.mark.long
def test_the_manual_s_examples_run(tmp_path):
    blocks = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/sparse.md").read_text(), re.MULTILINE | re.DOTALL)
    assert blocks and all("assert " in block for block in blocks)
    python("-c", "\n".join(blocks), cwd=tmp_path)
