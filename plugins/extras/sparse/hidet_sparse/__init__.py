"""Sparse convolution of point clouds. docs/sparse.md is its guide.

Every process that uses a plugin imports this package, so its names load torch only when they are asked for.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hidet_sparse import nn, utils
    from hidet_sparse.cache import KernelMapCache
    from hidet_sparse.tensor import SparseTensor

__all__ = ["KernelMapCache", "SparseTensor", "nn", "utils"]

_HOMES = {"KernelMapCache": "cache", "SparseTensor": "tensor"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module
