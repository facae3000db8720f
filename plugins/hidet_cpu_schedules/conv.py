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
from hidet_cpu_schedules.blocking import gemm_schedule
from hidet_cpu_schedules.encoding import FLOAT32, Encoding
from hidet_cpu_schedules.gemm import Gemm
from hidet_cpu_schedules.microkernel import RegisterTile, register_tile
from hidet_cpu_schedules.packing import pack
from hidet_cpu_schedules.strided import Strided, as_strided, is_copy
from hidet_ops.geometry import Geometry

T = TypeVar("T")

# A slice of an OIHW weight holds every tap of a vector of channels, and must fit on the stack.
_MOST_TAPS = 128


def _ordered(channel: T, pixel: Sequence[T], planar: bool) -> list[T]:
    return [channel, *pixel] if planar else [*pixel, channel]


class PackedConvTask(Task):
    def __init__(
        self,
        x: TensorNode,
        w: TensorNode,
        geometry: Geometry,
        tile: RegisterTile,
        planar: bool,
        view: Strided | None,
        oihw: bool,
    ) -> None:
        encoding = self.encoding = FLOAT32 if view else Encoding(x.dtype, w.dtype)
        channels, filters = x.shape[1 if planar else -1] // geometry.groups, geometry.shape[-1] // geometry.groups

        def element(n: Expr, *indices: Expr) -> Expr:
            group, column = indices[-1] // filters, indices[-1] % filters

            def term(c: Expr, *taps: Expr) -> Any:
                pixel = x[n, *_ordered(group * channels + c, geometry.pixel(indices[:-1], taps), planar)]
                k = ravel(_ordered(c, taps, oihw), _ordered(channels, geometry.kernel, oihw))
                weight = (
                    view.read(w, [group, k, column]) if view else encoding.element(w, [group], k, column, tile.width)
                )
                return cast(pixel, encoding.accumulator) * cast(weight, encoding.accumulator)

            return reduce([channels, *geometry.kernel], term, "sum")

        attributes = {"geometry": geometry, "tile": tile, "planar": planar, "view": view, "oihw": oihw}
        super().__init__("conv", [x, w], [compute("y", geometry.shape, element)], attributes=attributes)


class PackedConvOp(Operator):
    """`weights` are a matrix [K, filters] for each group, packed for `tile` or seen through a `view`.

    K runs over the taps and then the channels; or over the channels and then the taps, if it is in `oihw` order.
    """

    def __init__(self, x: Tensor, weights: Tensor, **attributes: Any) -> None:
        task = PackedConvTask(input_like(x, "x"), input_like(weights, "weights"), **attributes)
        super().__init__([x, weights], task.attrs, task)


def _matrices(w: Tensor, groups: int, oihw: bool) -> Tensor:
    filters = w.shape[0] // groups
    grouped = w.reshape([groups, filters, *w.shape[1:]])
    return ops.transpose(grouped, [0, *_ordered(2, range(3, grouped.ndim), oihw), 1]).reshape([groups, -1, filters])


def weights_in_place(w: Tensor, groups: int, planar: bool = False) -> tuple[Tensor, Strided, bool] | None:
    """If a kernel can read `w` where it lies: the flat tensor, its matrices, and whether K is in OIHW order."""
    for oihw in (planar, True):
        flat, view = as_strided(_matrices(w, groups, oihw))
        if not is_copy(flat) and (oihw == planar or view.strides[1] == 1):
            return flat, view, oihw
    return None


def packed_conv(x: Tensor, w: Tensor, geometry: Geometry, target: Target, *, planar: bool = False) -> Tensor:
    """`x` is NHWC, or NCHW if `planar`. `w` is the model's weight. Their types are their encoding.

    A weight that changes between runs is packed inside the GEMM. If it is so small that it stays in L1, each block of
    pixels would pack it again for nothing, so a kernel of its own packs it first.
    """
    encoding, groups = Encoding(x.dtype, w.dtype), geometry.groups
    x, geometry = geometry.padded(x, 2 if planar else 1)
    tile = register_tile(target, w.shape[0] // groups, encoding, may_be_low=True)
    packs_first = w.is_const or encoding.is_integer or w.nbytes <= 2 * target.caches[0]
    packs_first |= not planar and volume(geometry.kernel) > _MOST_TAPS
    found = None if packs_first else weights_in_place(w, groups, planar)
    weights, view, oihw = found or (pack(_matrices(w, groups, planar), tile.width, encoding), None, planar)
    return PackedConvOp(x, weights, geometry=geometry, tile=tile, planar=planar, view=view, oihw=oihw).outputs[0]


def conv_gemm(task: PackedConvTask) -> Gemm:
    (x, w), (y,), planar = task.inputs, task.outputs, task.attrs["planar"]
    geometry: Geometry = task.attrs["geometry"]
    groups, kernel, pixels = geometry.groups, geometry.kernel, y.shape[:-1]
    channels, filters, origin = x.shape[1 if planar else -1] // groups, y.shape[-1] // groups, [0] * len(kernel)
    assert isinstance(channels, int)
    view, interleaved = task.attrs["view"], task.attrs["oihw"] != planar
    joined = kernel[-1] if (planar or groups == 1) and geometry.dilations[-1] == 1 and not interleaved else 1
    taps = list(itertools.product(*map(range, kernel[:-1]), range(0, kernel[-1], joined)))

    def offset(n: Any, channel: Any, pixel: Sequence[Any]) -> Expr:
        return ravel([n, *_ordered(channel, pixel, planar)], x.shape)

    def row_start(group: Expr, row: Expr) -> Expr:
        n, *outputs = unravel(row, pixels)
        return offset(n, group * channels, geometry.pixel(outputs, origin))

    return Gemm(
        tile=task.attrs["tile"],
        encoding=task.encoding,
        batches=groups,
        m=volume(pixels),
        n=filters,
        k=joined if planar else joined * channels // task.encoding.steps,
        runs=[offset(0, c, geometry.pixel(origin, tap)) for c in range(channels if planar else 1) for tap in taps],
        a=x,
        b=w,
        c=y,
        row_start=row_start,
        strides=view.strides[1:] if view else (),
        interleaved=interleaved,
        b_start=lambda group: view.start([group]) if view else group * volume(w.shape[1:]),
        place=lambda group, row, column: (*unravel(row, pixels), group * filters + column),
    )


SCHEDULE = gemm_schedule("packed_conv", PackedConvTask, conv_gemm)
