"""The windows of a convolution, as the channels-last kernels see them."""

from collections.abc import Sequence

from attrs import evolve, frozen

import hidet_ops as ops
from hidet_core import Operator, Tensor, TensorNode
from hidet_core.ir import Dim, Expr, Shape, if_then_else, logical_and, simplify


@frozen
class Geometry:
    """`shape` is that of the result, channels last. `padding` is all leading amounts, then all trailing."""

    shape: Shape
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: tuple[Dim, ...]
    groups: int

    @staticmethod
    def of(op: Operator) -> "Geometry":
        """That of a `ConvOp` whose weight has a fixed shape."""
        (batch, filters, *pixels), kernel = op.outputs[0].shape, op.inputs[1].shape[2:]
        settings = (tuple(op.attrs[name]) for name in ("stride", "dilations", "padding"))
        return Geometry((batch, *pixels, filters), tuple(fixed(kernel)), *settings, op.attrs["groups"])  # type: ignore[call-arg,arg-type]

    def pixel(self, outputs: Sequence[Dim], taps: Sequence[Dim]) -> list[Dim]:
        """The input pixel under a tap of an output's window. It may lie in the padding."""
        steps = zip(outputs, self.stride, taps, self.dilations, self.padding, strict=False)
        return [output * stride + tap * dilation - leading for output, stride, tap, dilation, leading in steps]

    def padded(self, x: Tensor, first_axis: int) -> tuple[Tensor, "Geometry"]:
        """`x`, whose pixels start at `first_axis`, with the padding made real; and the geometry that then has none."""
        rank = len(self.kernel)
        before, after = [0] * first_axis, [0] * (x.ndim - rank - first_axis)
        pads = [*before, *self.padding[:rank], *after, *before, *self.padding[rank:], *after]
        return ops.pad(x, pads) if any(amount != 0 for amount in pads) else x, evolve(self, padding=(0,) * 2 * rank)


def fixed(shape: Sequence[Dim]) -> list[int]:
    sizes = [size for size in shape if isinstance(size, int)]
    assert len(sizes) == len(shape), "has_fast_form admits only weights of a fixed shape"
    return sizes


def is_inside(pixel: Sequence[Dim], sizes: Sequence[Dim]) -> Expr:
    return simplify(logical_and(*(logical_and(i >= 0, i < size) for i, size in zip(pixel, sizes, strict=True))))


def read_padded(x: TensorNode, n: Expr, pixel: Sequence[Dim], channel: Dim) -> Expr:
    """An element of a channels-last image, or zero outside it."""
    return if_then_else(is_inside(pixel, x.shape[1:-1]), x[n, *pixel, channel], 0)
