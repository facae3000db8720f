"""What test_hopper.py runs, in a process whose GPU is an sm_90."""

import numpy as np
import pytest

import hidet
from hidet.lang import attrs, cuda, shared_tensor
from hidet.lang.cuda import blockIdx, threadIdx
from hidet.lang.types import f32, i32, u64


def doubling(**options):
    """Each block brings in two tiles of [8, 8] by TMA, in turn. It writes whole tiles, and so shows their zeros."""
    with hidet.script_module() as module:

        @hidet.script
        def double(rows: i32, columns: i32, x: f32["rows", "columns"], y: f32[32, 16]):  # noqa: F821
            attrs.func_kind = "cuda_kernel"
            attrs.cuda.grid_dim, attrs.cuda.block_dim, attrs.cuda.cluster_dim = (rows + 7) // 8, 64, 2
            tile, barrier = shared_tensor(f32, [8, 8]), shared_tensor(u64, [1])
            if threadIdx.x == 0:
                cuda.mbarrier_init(barrier, 1)
            for half in range(2):
                cuda.syncthreads()
                if threadIdx.x == 32:
                    cuda.tma_load(tile, x, [blockIdx.x * 8, half * 8], barrier)
                cuda.mbarrier_wait(barrier, half)
                i, j = threadIdx.x // 8, threadIdx.x % 8
                y[blockIdx.x * 8 + i, half * 8 + j] = 2 * tile[i, j]

    return module.build(**options)


def check(function):
    inputs = [np.random.randn(rows, 12).astype(np.float32) for rows in (27, 27, 9)]
    for x, on_gpu in zip(inputs, [hidet.asarray(x, device="cuda") for x in inputs], strict=True):
        y, expected = hidet.zeros([32, 16], device="cuda"), np.zeros((32, 16), np.float32)
        function(*x.shape, on_gpu, y)
        expected[: len(x), :12] = 2 * x
        np.testing.assert_array_equal(y.cpu().numpy(), expected)
    for shape, complaint in ((17, 12), r"clusters of \[2, 1, 1\] do not divide"), ((16, 6), "multiple of 16 bytes"):
        with pytest.raises(hidet.HidetValueError, match=complaint):
            function(*shape, hidet.zeros(shape, device="cuda"), y)
