"""The home of `helpers`."""

from hidet_sparse.utils import helpers

__all__ = ["helpers"]
