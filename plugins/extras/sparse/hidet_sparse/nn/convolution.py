"""Sparse convolution as a torch module."""

import math
from typing import Any

import numpy as np
import torch

from hidet_core import HidetTypeError, HidetValueError, Tensor, asarray, data_type
from hidet_sparse import grouping, steps
from hidet_sparse.cache import KernelMapCache, find_cloud
from hidet_sparse.cloud import Cloud, Window
from hidet_sparse.knobs import Knobs
from hidet_sparse.nn.layers import SparseModule, on_features
from hidet_sparse.offsets import Axes, Sizes, checked_ndim, kernel_rows, per_axis, positive
from hidet_sparse.tensor import SparseTensor, validate
from hidet_sparse.traced import Traced


class SparseConv(SparseModule):
    """The output at `q` is the sum over `k` of `input[q + offset_k] @ kernel[k]`, plus `bias`.

    Stride 1 keeps the input's points, in their order. A larger one floors them to multiples of the new stride, and
    gives the distinct ones in sorted order. A `transposed` layer returns to the points that the cloud had at the finer
    stride, and adds `input[q] @ kernel[k]` to the output at `q + offset_k`.
    """

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        self.ndim, self.transposed = checked_ndim(ndim), bool(transposed)
        self.in_channels = positive(in_channels, "in_channels")
        self.out_channels = positive(out_channels, "out_channels")
        self.kernel_size = per_axis(kernel_size, self.ndim, "kernel_size")
        self.stride = per_axis(stride, self.ndim, "stride")
        self.dilation = per_axis(dilation, self.ndim, "dilation")
        self.kernel = torch.nn.Parameter(torch.empty(self._kernel_shape()))
        self.register_parameter("bias", torch.nn.Parameter(torch.empty(self.out_channels)) if bias else None)
        self._cache: KernelMapCache | None = None
        self._knobs = Knobs()
        self.reset_parameters()

    def _kernel_shape(self) -> Axes:
        return math.prod(self.kernel_size), self.in_channels, self.out_channels

    def reset_parameters(self) -> None:
        """Uniform within 1 / sqrt(volume * in_channels), as for torch's convolutions."""
        bound = (math.prod(self.kernel_size) * self.in_channels) ** -0.5
        for parameter in self.parameters(recurse=False):
            torch.nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        shape = f"kernel_size={self.kernel_size}, stride={self.stride}, dilation={self.dilation}"
        return f"{self.in_channels}, {self.out_channels}, {shape}, bias={self.bias is not None}, transposed={self.transposed}"  # noqa: E501

    def forward(self, x: SparseTensor) -> SparseTensor:
        self._check(x)
        window = Window(x.stride, self._output_stride(x.stride), self.kernel_size, self.dilation, self.transposed)
        cloud = find_cloud(x, self._cache)
        if not self.transposed:
            dtype = self._cache.dtype if self._cache else x.C.dtype
            cloud.coarsen(window.source, window.target, data_type(str(dtype).removeprefix("torch.")))
        weights = [self.kernel] if self.bias is None else [self.kernel, self.bias]
        features = on_features(lambda *tensors: self._convolve(cloud, window, *tensors), x.F, *weights)
        coordinates, batch_dims = x.C, x.batch_dims
        if window.target != window.source:
            level = cloud.levels[window.target]
            coordinates = _hand_out(level.coordinates, cloud)
            batch_dims = None if batch_dims is None else _hand_out(level.boundaries, None)
        y = SparseTensor(features, coordinates, stride=window.target, batch_dims=batch_dims)
        y._cloud = cloud
        return y

    def _check(self, x: SparseTensor) -> None:
        validate(x)
        if (x.ndim, x.F.shape[1]) != (self.ndim, self.in_channels):
            raise HidetValueError(
                f"the layer takes {self.in_channels} channels in {self.ndim} dimensions, not {x.F.shape[1]} in {x.ndim}"
            )
        for name, shape in ("kernel", self._kernel_shape()), ("bias", (self.out_channels,)):
            if (weight := getattr(self, name)) is None:
                continue
            if tuple(weight.shape) != shape:
                raise HidetValueError(f"the layer's {name} must have the shape {list(shape)}, not {list(weight.shape)}")
            if weight.dtype != x.F.dtype:
                raise HidetTypeError(f"the features are {x.F.dtype}, and the layer's {name} is {weight.dtype}")
            if not isinstance(x.F, Traced) and weight.device != x.F.device:
                raise HidetValueError(f"the features are on {x.F.device}, and the layer's {name} on {weight.device}")

    def _output_stride(self, stride: Axes) -> Axes:
        pairs = list(zip(stride, self.stride, strict=True))
        if self.transposed and any(given % own for given, own in pairs):
            raise HidetValueError(
                f"a transposed layer of stride {self.stride} has nothing to return to from an input of stride {stride}"
            )
        return per_axis([a // b if self.transposed else a * b for a, b in pairs], self.ndim, "the output's stride")

    def _convolve(self, cloud: Cloud, window: Window, x: Tensor, kernel: Tensor, *bias: Tensor) -> Tensor:
        rows = kernel_rows(self.kernel_size, self._cache.layout if self._cache else "minuet")
        slots = asarray(rows[::-1].copy() if self.transposed else rows, device=x.device)
        table, level, knobs = cloud.kernel_map(window), cloud.levels[window.target], self._knobs
        if x.device.kind != "cuda":
            inputs = x, kernel, slots, table, level.order, level.rank, *bias
            return steps.convolve(*inputs, block_rows=knobs.block_rows)[0]
        threshold = asarray(np.array(knobs.padding_threshold, np.float64), device=x.device)
        inputs = x, kernel, slots, *cloud.pairs(window), level.rank, threshold, *bias
        return grouping.convolve(*inputs, gather_tile=knobs.gather_tile, scatter_tile=knobs.scatter_tile)[0]


def _hand_out(tensor: Tensor, cloud: Cloud | None) -> Any:
    """A cloud's tensor for the caller, who may write to it."""
    return Traced(tensor, cloud) if tensor.is_symbolic() else tensor.copy().torch()


class SparseConv3d(SparseConv):
    """`SparseConv` in three dimensions."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        dilation: Sizes = 1,
        bias: bool = False,
        transposed: bool = False,
    ) -> None:
        super().__init__(3, in_channels, out_channels, kernel_size, stride, dilation, bias, transposed)
