"""The processor's features and the usable cores, as Python finds them and as the C export does."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hidet_core import usable_cores
from hidet_cpu.architectures import ARCHITECTURES
from hidet_cpu.features import FEATURES, Cpuid, Hwcap, c_test, host_features, host_machine
from hidet_cpu.toolchain import LIBRARY, build_library, support_files

OWN = [name for name, row in FEATURES.items() if isinstance(row, Cpuid if host_machine() == "x86_64" else Hwcap)]
SOURCE = f"""
#define _GNU_SOURCE
#include "machine.h"
#pragma GCC visibility push(default)
long within_quota(const char *membership, const char *mounts) {{ return hidet_within_quota(8, membership, mounts); }}
int has(int feature) {{ return (int[]){{{", ".join(map(c_test, OWN))}}}[feature]; }}
"""


@pytest.fixture(scope="module")
def in_c():
    return ctypes.CDLL(str(build_library("tests", {**support_files("machine.h"), "test.c": SOURCE}, []) / LIBRARY))


def test_the_features_are_those_that_linux_lists(in_c):
    listed = set(Path("/proc/cpuinfo").read_text().split())
    assert host_features() == listed & set(FEATURES) == {name for i, name in enumerate(OWN) if in_c.has(i)}


def test_every_feature_of_an_architecture_can_be_tested():
    assert {name for row in ARCHITECTURES.values() for name in row.features} <= set(FEATURES)


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("valgrind") or host_machine() != "x86_64", reason="needs valgrind on x86-64")
def test_a_feature_that_is_hidden_from_the_process_is_not_used():
    """valgrind's processor has no AVX-512, whatever /proc/cpuinfo says."""
    script = "import hidet; x = hidet.symbol([64, 64]); f = hidet.compile(hidet.trace_from(x @ x))\n"
    script += "assert 'v4' not in f.arch and f(hidet.ones([64, 64])).numpy().min() == 64"
    subprocess.run(["valgrind", "--tool=none", "-q", sys.executable, "-c", script], check=True, timeout=600)


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


V2 = "/ {}/ rw shared:9 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "/ {}/both rw - cgroup cgroup rw,cpu,cpuacct"
JOB = "5:memory:/other\n4:cpuacct,cpu:/job\n3:cpuset:/other\n0::/job\n"


@pytest.mark.parametrize(
    ("membership", "mount", "files", "cores"),
    [
        ("0::/\n", V2, {"cpu.max": "300000 100000\n"}, 3),
        ("0::/\n", V2, {"cpu.max": "max 100000\n"}, 8),
        ("0::/\n", V2, {"cpu.max": "250000 100000\n"}, 2),
        ("0::/\n", V2, {"cpu.max": "20000 100000\n"}, 1),
        ("0::/\n", V2, {"cpu.max": "6400000 100000\n"}, 8),
        ("0::/\n", V2, {"cpu.max": ""}, 8),
        ("0::/a/b\n", V2, {"a/b/cpu.max": "600000 100000\n", "a/cpu.max": "200000 50000\n"}, 4),
        ("0::/a:b c\n", V2, {"a:b c/cpu.max": "600000 100000\n"}, 6),
        ("0::/as/the/host/names/it\n", V2, {"cpu.max": "300000 100000\n"}, 3),
        ("0::/pod/a\n", V2.replace("/", "/pod", 1), {"a/cpu.max": "200000 100000\n"}, 2),
        ("0::/podium\n", V2.replace("/", "/pod", 1), {"cpu.max": "300000 100000\n"}, 3),
        (JOB, V1, version_1("both/job", 500000), 5),
        (JOB, V1, version_1("both/job", -1), 8),
        (JOB, V1.replace("/", "/job", 1), version_1("both", 200000), 2),
        (JOB, V1.replace("cpu,cpuacct", "cpuset"), version_1("both/job", 200000), 8),
        ("", V2, {"cpu.max": "300000 100000\n"}, 8),
    ],
)
def test_the_tightest_quota_caps_the_affinity_mask(tmp_path, monkeypatch, in_c, membership, mount, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    mounts = f"1 0 8:1 / / rw - ext4 /dev/root rw\n2 1 0:26 {mount.format(tmp_path)}\n"
    for name, text in {"cgroup": membership, "mountinfo": mounts, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(membership=tmp_path / "cgroup") == cores
    assert in_c.within_quota(bytes(tmp_path / "cgroup"), bytes(tmp_path / "mountinfo")) == cores
