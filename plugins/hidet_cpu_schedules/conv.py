"""Convolution as a matrix product that is never laid out: the tiling is that of `gemm`.

A row of the product is one output pixel, and a column one filter. With channels last, the pixels under one line of
the kernel are contiguous, so a 3x3 window is three runs of 3 * channels elements, read in place:

    x[n, h    , w : w + 3, :]
    x[n, h + 1, w : w + 3, :]      times      packed weights [3 * 3 * channels, filters]
    x[n, h + 2, w : w + 3, :]

A network's first layer reads its few *planar* channels where they lie, as runs x[n, c, h + i, w : w + 3]. Padding
is an operator of its own, so no run needs a test. Groups are the product's batches.
"""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import hidet_ops as ops
from hidet_core import Operator, Target, Task, Tensor, TensorNode, compute, input_like, reduce
from hidet_core.ir import Expr, cast, ravel, unravel, volume
from hidet_cpu_schedules.encoding import Encoding
from hidet_cpu_schedules.gemm import Gemm, gemm_schedule
from hidet_cpu_schedules.microkernel import RegisterTile, register_tile
from hidet_cpu_schedules.packing import pack
from hidet_ops.geometry import Geometry

T = TypeVar("T")


def _ordered(channel: T, pixel: Sequence[T], planar: bool) -> list[T]:
    return [channel, *pixel] if planar else [*pixel, channel]


class PackedConvTask(Task):
    def __init__(self, x: TensorNode, w: TensorNode, geometry: Geometry, tile: RegisterTile, planar: bool) -> None:
        encoding = Encoding(x.dtype, w.dtype)
        channels, filters = x.shape[1 if planar else -1] // geometry.groups, geometry.shape[-1] // geometry.groups

        def element(n: Expr, *indices: Expr) -> Expr:
            group, column = indices[-1] // filters, indices[-1] % filters

            def term(c: Expr, *taps: Expr) -> Any:
                pixel = x[n, *_ordered(group * channels + c, geometry.pixel(indices[:-1], taps), planar)]
                line = ravel(_ordered(c, taps, planar), _ordered(channels, geometry.kernel, planar))
                weight = encoding.element(w, [group], line, column, tile.width)
                return cast(pixel, encoding.accumulator) * cast(weight, encoding.accumulator)

            return reduce([channels, *geometry.kernel], term, "sum")

        attributes = {"geometry": geometry, "tile": tile, "planar": planar}
        super().__init__("conv", [x, w], [compute("y", geometry.shape, element)], attributes=attributes)


class PackedConvOp(Operator):
    """`weights` are one matrix [taps * channels, filters] for each group, packed for `tile`."""

    def __init__(self, x: Tensor, weights: Tensor, geometry: Geometry, tile: RegisterTile, planar: bool) -> None:
        task = PackedConvTask(input_like(x, "x"), input_like(weights, "weights"), geometry, tile, planar)
        super().__init__([x, weights], task.attrs, task)


def packed_conv(x: Tensor, w: Tensor, geometry: Geometry, target: Target, *, planar: bool = False) -> Tensor:
    """`x` has its channels last, or first if `planar`. `w` is the model's weight. Their types are their encoding."""
    encoding = Encoding(x.dtype, w.dtype)
    groups, (filters, channels, *kernel) = geometry.groups, w.shape
    x, geometry = geometry.padded(x, 2 if planar else 1)
    tile = register_tile(target, filters // groups, encoding, may_be_low=True)
    grouped = ops.reshape(w, [groups, filters // groups, channels, *kernel])
    lines = ops.transpose(grouped, [0, *_ordered(2, range(3, grouped.ndim), planar), 1])
    matrices = ops.reshape(lines, [groups, -1, filters // groups])
    return PackedConvOp(x, pack(matrices, tile.width, encoding), geometry, tile, planar).outputs[0]


def conv_gemm(task: PackedConvTask) -> Gemm:
    (x, w), (y,), planar = task.inputs, task.outputs, task.attrs["planar"]
    geometry: Geometry = task.attrs["geometry"]
    groups, kernel, pixels = geometry.groups, geometry.kernel, y.shape[:-1]
    channels, filters, origin = x.shape[1 if planar else -1] // groups, y.shape[-1] // groups, [0] * len(kernel)
    assert isinstance(channels, int)
    joined = kernel[-1] if (planar or groups == 1) and geometry.dilations[-1] == 1 else 1
    taps = list(itertools.product(*map(range, kernel[:-1]), range(0, kernel[-1], joined)))

    def offset(n: Any, channel: Any, pixel: Sequence[Any]) -> Expr:
        return ravel([n, *_ordered(channel, pixel, planar)], x.shape)

    def row_start(group: Expr, row: Expr) -> Expr:
        n, *outputs = unravel(row, pixels)
        return offset(n, group * channels, geometry.pixel(outputs, origin))

    return Gemm(
        tile=task.attrs["tile"],
        encoding=(encoding := Encoding(x.dtype, w.dtype)),
        batches=groups,
        rows=volume(pixels),
        columns=filters,
        depth=joined if planar else joined * channels // encoding.steps,
        runs=[offset(0, c, geometry.pixel(origin, tap)) for c in range(channels if planar else 1) for tap in taps],
        a=x,
        b=w,
        c=y,
        row_start=row_start,
        first_panel=lambda group: group * w.shape[1],
        place=lambda group, row, column: (*unravel(row, pixels), group * filters + column),
    )


SCHEDULE = gemm_schedule("packed_conv", PackedConvTask, conv_gemm)
