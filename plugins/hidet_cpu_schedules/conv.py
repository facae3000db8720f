"""Channels-last convolution as a matrix product that is never laid out: the tiling is that of `product`.

A row of the product is one output pixel, and a column one filter. With channels last, the pixels under one line of
the kernel are contiguous, so a 3x3 window is three runs of 3 * channels elements, read in place:

    x[n, h    , w : w + 3, :]
    x[n, h + 1, w : w + 3, :]      times      packed weights [3 * 3 * channels, filters]
    x[n, h + 2, w : w + 3, :]

Padding is an operator of its own, so no run needs a test. Groups are the product's batches.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from attrs import frozen

import hidet_ops as ops
from hidet_core import Operator, Schedule, Target, Task, Tensor, TensorNode, compute, input_like, reduce
from hidet_core.ir import Dim, Expr, Shape, float32, is_static, ravel, unravel, volume
from hidet_cpu_schedules.matmul import computes_in_float32
from hidet_cpu_schedules.microkernel import RegisterTile, register_tile
from hidet_cpu_schedules.packing import pack
from hidet_cpu_schedules.product import Product, tiled_product
from hidet_lang import Script


@frozen
class Geometry:
    """A convolution without padding. `shape` is that of its result, channels last."""

    shape: Shape
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int

    def pixel(self, outputs: Sequence[Dim], taps: Sequence[Dim]) -> list[Dim]:
        steps = zip(outputs, self.stride, taps, self.dilations, strict=True)
        return [output * stride + tap * dilation for output, stride, tap, dilation in steps]


class PackedConvTask(Task):
    def __init__(self, x: TensorNode, w: TensorNode, geometry: Geometry, tile: RegisterTile) -> None:
        window, filters = (*geometry.kernel, x.shape[-1] // geometry.groups), geometry.shape[-1] // geometry.groups

        def element(n: Expr, *indices: Expr) -> Expr:
            group, column = indices[-1] // filters, indices[-1] % filters

            def term(*taps: Expr) -> Any:
                pixel = x[n, *geometry.pixel(indices[:-1], taps[:-1]), group * window[-1] + taps[-1]]
                return pixel * w[group, column // tile.width, ravel(taps, window), column % tile.width]

            return reduce(window, term, "sum")

        attributes = {"geometry": geometry, "tile": tile}
        super().__init__("conv", [x, w], [compute("y", geometry.shape, element)], attributes=attributes)


class PackedConvOp(Operator):
    """`weights` are one matrix [taps * channels, filters] for each group, packed for `tile`."""

    def __init__(self, x: Tensor, weights: Tensor, geometry: Geometry, tile: RegisterTile) -> None:
        task = PackedConvTask(input_like(x, "x"), input_like(weights, "weights"), geometry, tile)
        super().__init__([x, weights], task.attrs, task)


class DepthwiseConvOp(Operator):
    """Each channel has its own filter, so there is no matrix product: `weights` are [*kernel, channels]."""

    def __init__(self, x: Tensor, weights: Tensor, geometry: Geometry) -> None:
        image, w = input_like(x, "x"), input_like(weights, "weights")

        def element(n: Expr, *indices: Expr) -> Expr:
            *outputs, c = indices
            return reduce(
                geometry.kernel, lambda *taps: image[n, *geometry.pixel(outputs, taps), c] * w[*taps, c], "sum"
            )

        task = Task("depthwise_conv", [image, w], [compute("y", geometry.shape, element)])
        super().__init__([x, weights], {"geometry": geometry}, task)


def has_fast_form(op: Operator) -> bool:
    """Whether `convolve_channels_last` can stand in for this `ConvOp`."""
    x, w = op.inputs
    return computes_in_float32(op) and is_static([x.shape[1], *w.shape]) and w.size != 0


def convolve_channels_last(op: Operator, x: Tensor, w: Tensor, target: Target) -> Tensor:
    """The result of a `ConvOp`, channels last, given its input `x` in that layout and its weight `w`."""
    (y,), groups, padding = op.outputs, op.attrs["groups"], op.attrs["padding"]
    filters, channels, *kernel = (int(size) for size in w.shape if isinstance(size, int))
    rank = len(kernel)
    geometry = Geometry(
        (y.shape[0], *y.shape[2:], filters), tuple(kernel), op.attrs["stride"], op.attrs["dilations"], groups
    )
    x, w = x.astype(float32), w.astype(float32)
    if any(amount != 0 for amount in padding):
        x = ops.pad(x, [0, *padding[:rank], 0, 0, *padding[rank:], 0])

    if channels == 1 and filters == groups > 1:
        weights = ops.transpose(ops.reshape(w, [filters, *kernel]), [*range(1, rank + 1), 0])
        return DepthwiseConvOp(x, weights, geometry).outputs[0].astype(y.dtype)
    tile = register_tile(target, filters // groups)
    grouped = ops.reshape(w, [groups, filters // groups, channels, *kernel])
    matrices = ops.reshape(ops.transpose(grouped, [0, *range(3, rank + 3), 2, 1]), [groups, -1, filters // groups])
    return PackedConvOp(x, pack(matrices, tile.width), geometry, tile).outputs[0].astype(y.dtype)


def _implement(task: PackedConvTask, target: Target) -> Script:
    (x, w), (y,) = task.inputs, task.outputs
    geometry: Geometry = task.attrs["geometry"]
    groups, kernel, pixels = geometry.groups, geometry.kernel, y.shape[:-1]
    channels, filters, origin = x.shape[-1] // groups, y.shape[-1] // groups, [0] * len(kernel)
    joined = kernel[-1] if groups == 1 and geometry.dilations[-1] == 1 else 1
    taps = itertools.product(*map(range, kernel[:-1]), range(0, kernel[-1], joined))

    def row_start(group: Expr, row: Expr) -> Expr:
        n, *outputs = unravel(row, pixels)
        return ravel([n, *geometry.pixel(outputs, origin), group * channels], x.shape)

    product = Product(
        tile=task.attrs["tile"],
        batches=groups,
        rows=volume(pixels),
        columns=filters,
        depth=joined * channels,
        runs=[ravel([0, *geometry.pixel(origin, tap), 0], x.shape) for tap in taps],
        a=x,
        b=w,
        c=y,
        row_start=row_start,
        first_panel=lambda group: group * w.shape[1],
        place=lambda group, row, column: (*unravel(row, pixels), group * filters + column),
    )
    return tiled_product(product, target)


SCHEDULE = Schedule("packed_conv", "cpu", _implement, task=PackedConvTask)
