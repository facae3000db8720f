"""Channels-last convolution as an implicit GEMM: a `Product` whose left operand is never laid out.

    row        one output pixel
    column     one filter
    depth      the taps of the window, and under each its channels, which are contiguous

A chunk of the depth is 16 bytes of one pixel, so it is one asynchronous copy, or zeros if the pixel is padding.
Groups are the product's batches. A depthwise convolution is no product, and the generic schedule suits it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from attrs import frozen

import hidet_ops as ops
from hidet_core import (
    FlowGraph,
    GraphPass,
    Operator,
    PassContext,
    Task,
    Tensor,
    TensorNode,
    compute,
    input_like,
    reduce,
)
from hidet_core.ir import Dim, Expr, Shape, cast, float32, if_then_else, is_static, logical_and, unravel, volume
from hidet_cuda_schedules.product import Product, ProductTask, Settings, is_tiled
from hidet_cuda_schedules.tiles import CHUNK
from hidet_lang.cuda import coordinates
from hidet_ops.layout import carry_channels_last

# An image's 3 channels are padded to this many, for the copies to be 8 or 16 bytes.
_FEWEST_CHANNELS = 4


@frozen
class Window:
    """`shape` is that of the result, channels last. `padding` is all leading amounts, then all trailing."""

    shape: Shape
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[Dim, ...]

    def read(self, x: TensorNode, pixel: Sequence[Any], taps: Sequence[Any], channel: Dim) -> Expr:
        """The element under one tap of an output pixel's window, or 0."""
        places, inside = [], []
        for axis, (output, tap) in enumerate(zip(pixel[1:], taps, strict=True)):
            before, after = self.padding[axis], self.padding[len(taps) + axis]
            places.append(output * self.stride[axis] + tap * self.dilations[axis] - before)
            inside += [before == 0 or places[-1] >= 0, after == 0 or places[-1] < x.shape[1 + axis]]
        return if_then_else(logical_and(*inside), x[pixel[0], *places, channel], 0)


class ImplicitGemmOp(Operator):
    """`weights` are [groups, filters in a group, taps * channels in a group], and then zeros."""

    def __init__(self, x: Tensor, weights: Tensor, window: Window, settings: Settings) -> None:
        image, w = input_like(x, "x"), input_like(weights, "weights")
        (groups, filters, padded), pixels = w.shape, window.shape[:-1]
        channels, area = volume([x.shape[-1] // groups]), volume(pixels[1:])
        depth = volume([*window.kernel, channels])

        def patch(group: Expr, pixel: Sequence[Expr], k: Expr) -> Expr:
            *taps, channel = unravel(k, [*window.kernel, channels])
            return window.read(image, pixel, taps, group * channels + channel)

        def element(*i: Expr) -> Expr:
            group, column = unravel(i[-1], [groups, filters])
            total = reduce(
                [depth], lambda k: cast(patch(group, i[:-1], k), float32) * cast(w[group, column, k], float32), "sum"
            )
            return cast(total, x.dtype)

        y, attributes = compute("y", window.shape, element), {"window": window, "settings": settings}
        task = ProductTask("conv", [image, w], [y], attributes=attributes | {"free": ()})
        task.product = Product(
            batches=groups,
            rows=volume(pixels),
            columns=filters,
            depth=depth,
            a=lambda group, row, k: patch(group, (row // area, *coordinates(row % area, pixels[1:])), k),
            b=lambda group, column, k: w[group, column, k],
            b_depth=padded,
            transposed=True,
            c=y,
            place=lambda group, row, column: (*unravel(row, pixels), group * filters + column),
        )
        super().__init__([x, weights], attributes, task)


class ChannelwiseOp(Operator):
    """A depthwise convolution. `weights` are [*kernel, channels]."""

    def __init__(self, x: Tensor, weights: Tensor, window: Window) -> None:
        image, w = input_like(x, "x"), input_like(weights, "weights")

        def element(*i: Expr) -> Expr:
            def term(*taps: Expr) -> Any:
                return cast(window.read(image, i[:-1], taps, i[-1]), float32) * cast(w[*taps, i[-1]], float32)

            return cast(reduce(window.kernel, term, "sum"), x.dtype)

        task = Task("depthwise_conv", [image, w], [compute("y", window.shape, element)])
        super().__init__([x, weights], {"window": window}, task)


def _has_fast_form(op: Operator) -> bool:
    x, w = op.inputs
    return is_tiled(op) and is_static([x.shape[1], *w.shape]) and 0 not in (w.size, x.size)


def _convolve(op: Operator, x: Tensor, w: Tensor, context: PassContext) -> Tensor:
    (y,), groups = op.outputs, op.attrs["groups"]
    filters, channels, *kernel = (size for size in w.shape if isinstance(size, int))
    geometry = (op.attrs[name] for name in ("stride", "dilations", "padding"))
    window = Window((y.shape[0], *y.shape[2:], filters), tuple(kernel), *geometry)
    x, w = x.astype(y.dtype), ops.transpose(w.astype(y.dtype), [0, *range(2, w.ndim), 1])
    if channels == 1 and filters == groups > 1:
        return ChannelwiseOp(x, ops.transpose(w.squeeze(-1), [*range(1, w.ndim - 1), 0]), window).outputs[0]
    if groups == 1 and channels == _FEWEST_CHANNELS - 1:
        x, w = (ops.pad(z, [0] * (2 * z.ndim - 1) + [1]) for z in (x, w))
    matrices = ops.reshape(w, [groups, filters // groups, -1])
    if missing := -matrices.shape[-1] % (CHUNK // y.dtype.nbytes):
        matrices = ops.pad(matrices, [0] * 5 + [missing])
    return ImplicitGemmOp(x, matrices, window, Settings.of(y.dtype, context.configs)).outputs[0]


def _carry_layout(graph: FlowGraph, context: PassContext) -> FlowGraph:
    return carry_channels_last(graph, _has_fast_form, partial(_convolve, context=context))


CHANNELS_LAST = GraphPass("channels_last", _carry_layout, phase="layout", backend="cuda")
