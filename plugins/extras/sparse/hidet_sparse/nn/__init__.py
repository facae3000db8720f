"""The layers: torch modules that take a `SparseTensor`."""

from hidet_sparse.nn import functional
from hidet_sparse.nn.convolution import SparseConv, SparseConv3d
from hidet_sparse.nn.layers import BatchNorm, GlobalAvgPool, GlobalMaxPool, GlobalSumPool, LeakyReLU, ReLU, ReLU6

__all__ = [
    "BatchNorm",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GlobalSumPool",
    "LeakyReLU",
    "ReLU",
    "ReLU6",
    "SparseConv",
    "SparseConv3d",
    "functional",
]
