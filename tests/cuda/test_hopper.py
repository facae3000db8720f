"""`sm_90a`, thread block clusters and tensor maps."""

from pathlib import Path

import pytest

import hidet
from tests.cuda.hopper import doubling
from tests.cuda_rig import gpu
from tests.support.gpus import compile_for_gpu
from tests.support.processes import ROOT, Sandbox

SAMPLE = Path(__file__).with_name("samples") / "tma-abi-2"


@pytest.mark.skipif(not gpu.simulated and hidet.cuda.compute_capability() != (9, 0), reason="it needs an sm_90")
def test_tma_in_clusters_from_a_new_build_and_from_a_saved_one(tmp_path):
    Sandbox(tmp_path, gpu.environment(arch="sm_90")).script(f"""
        import sys; sys.path.append({str(ROOT)!r})
        import hidet
        from tests.cuda.hopper import check, doubling
        check(doubling(arch="sm_90a"))
        check(hidet.runtime.load_compiled_module({str(SAMPLE)!r}))
    """)


def test_an_earlier_gpu_is_refused():
    with pytest.raises(hidet.HidetError, match="clusters and TMA work from sm_90 on"):
        doubling(arch="sm_80")


@pytest.mark.skipif(not gpu.simulated, reason="the stand-in is an sm_80")
def test_code_for_sm_90a_runs_on_nothing_else():
    compiled = compile_for_gpu(abs, [[1]], arch="sm_90a")
    assert compiled.binary.details["abi"] == 1
    with pytest.raises(hidet.UnsupportedError, match="lacks a GPU that runs sm_90a"):
        compiled(hidet.ones([1], device="cuda"))
