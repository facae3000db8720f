"""Functions that make sparse tensors."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch

from hidet_core import HidetTypeError, HidetValueError
from hidet_sparse.offsets import as_tuple
from hidet_sparse.tensor import SparseTensor, check_matrix, common_points, listed_boundaries

__all__ = ["cat", "voxelize"]


def cat(*tensors: SparseTensor | Sequence[SparseTensor]) -> SparseTensor:
    """The channels of tensors that have the same points, side by side. They come as a list, or one by one."""
    listed: list[Any] = [x for given in tensors for x in (given if isinstance(given, Sequence) else [given])]
    if not listed:
        raise HidetValueError("cat needs at least one tensor")
    return common_points(listed, "cat").with_features(torch.cat([x.F for x in listed], 1))


def voxelize(
    points: Any,
    features: Any,
    voxel_size: float | Sequence[float] = 1.0,
    *,
    batch_dims: Any = None,
    return_inverse: bool = False,
) -> Any:
    """A `SparseTensor` of the voxels `floor(points / voxel_size)`, sorted, each with its points' mean features.

    With `return_inverse`, also the row of each point's voxel.
    """
    check_matrix(points, "the points")
    check_matrix(features, "the features")
    if not features.dtype.is_floating_point:
        raise HidetTypeError(f"the features must be floats, not {features.dtype}")
    if len(points) != len(features):
        raise HidetValueError(f"there are {len(features)} rows of features for {len(points)} points")
    sizes = as_tuple(voxel_size, size=points.shape[1], name="voxel_size")
    if not all(isinstance(size, Real) and 0 < float(size) < torch.inf for size in sizes):
        raise HidetValueError(f"voxel_size must be positive, not {voxel_size!r}")
    cells = (points.double() / points.new_tensor(sizes, dtype=torch.float64)).floor()
    if not (cells.abs() < 2**31).all():
        raise HidetValueError("the points must be finite, and within 2^31 voxels of the origin")
    boundaries = points.new_tensor(listed_boundaries(batch_dims, len(points)), dtype=torch.int64)
    rows = torch.cat([torch.repeat_interleave(boundaries.diff())[:, None], cells.long()], 1)

    order = torch.arange(len(rows), device=rows.device)
    for column in reversed(rows.unbind(1)):
        order = order[column[order].argsort(stable=True)]
    voxels, places, counts = (
        rows[order].unique_consecutive(dim=0, return_inverse=True, return_counts=True)
        if len(rows)
        else (rows, order, order)
    )
    # Each voxel's points are added in their own order, where `index_add` would leave that to a GPU's atomics.
    sums = torch.segment_reduce(features[order].double(), "sum", lengths=counts) if len(rows) else features.double()
    ends = (
        None
        if batch_dims is None
        else torch.searchsorted(voxels[:, 0].contiguous(), torch.arange(len(boundaries), device=rows.device))
    )
    result = SparseTensor((sums / counts[:, None]).to(features.dtype), voxels[:, 1:].int(), batch_dims=ends)
    return (result, places[order.argsort()]) if return_inverse else result
