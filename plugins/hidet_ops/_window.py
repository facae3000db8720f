"""The sliding window of convolutions and pools.

padded axis    . . x x x x x x x .        leading 2, size 7, trailing 1
output 0       o   o   o                  kernel 3, dilation 2: a span of 5
output 1             o   o   o            stride 3
"""

from collections.abc import Sequence

from attrs import frozen

from hidet_core import Guards, HidetValueError, TensorNode
from hidet_core.ir import (
    Dim,
    Expr,
    ExprLike,
    as_dim,
    as_expr,
    ceil_div,
    if_then_else,
    logical_and,
    primitives,
    simplify,
)
from hidet_ops._arguments import Sizes, amounts_of, integer, per_axis


@frozen
class Window:
    """A window along one axis of `size` elements. With `ceil_mode` the last one may hang over the padding's end."""

    size: Dim
    kernel: Dim
    stride: int
    dilation: int
    leading: Dim
    trailing: Dim
    ceil_mode: bool = False

    @property
    def span(self) -> Dim:
        return as_dim((self.kernel - 1) * self.dilation + 1)

    def count(self, guards: Guards) -> Dim:
        """The number of windows. None starts in the trailing padding under `ceil_mode`."""
        padded = as_dim(self.leading + self.size + self.trailing)
        slack = padded - self.span + (self.stride - 1 if self.ceil_mode else 0)
        for amount in self.leading, self.trailing:
            guards.require(amount >= 0, f"padding cannot be negative, but is {amount}")
        guards.require(slack >= 0, f"a window that spans {self.span} must fit in the padded size {padded}")
        count = slack // self.stride + 1
        return as_dim(
            primitives.min(count, ceil_div(self.leading + self.size, self.stride)) if self.ceil_mode else count
        )

    def position(self, output: Expr, tap: Dim) -> Expr:
        return as_expr(output * self.stride + tap * self.dilation - self.leading)

    def contains(self, position: Dim) -> Expr:
        """Whether a tap lies on an element. An end that no window can pass is not tested."""
        after_start = True if self.leading == 0 else position >= 0
        before_end = True if self.trailing == 0 and not self.ceil_mode else position < self.size
        return simplify(logical_and(after_start, before_end))

    def taps(self, output: Expr, include_padding: bool) -> Dim:
        """How many of a window's taps lie on elements, or also on padding. Overhang never counts."""
        start = self.position(output, 0)
        first: Dim = 0
        last = self.kernel
        if not include_padding and self.leading != 0:
            first = primitives.max(first, ceil_div(-start, self.dilation))
        if self.ceil_mode or (not include_padding and self.trailing != 0):
            end = self.size + self.trailing if include_padding else self.size
            last = primitives.min(last, ceil_div(end - start, self.dilation))
        return as_dim(last - first)


def _steps(values: Sizes, count: int, name: str) -> list[int]:
    steps = [integer(step, name) for step in per_axis(values, count, name)]
    if min(steps) < 1:
        raise HidetValueError(f"{name} must be positive, not {steps}")
    return steps


def spatial_rank(x: TensorNode, name: str) -> int:
    if x.ndim < 3:
        raise HidetValueError(f"{name} needs a tensor of shape [batch, channels, *spatial], not {list(x.shape)}")
    return x.ndim - 2


def windows_over(
    sizes: Sequence[Dim], kernel: Sizes, stride: Sizes, dilations: Sizes, padding: Sizes, ceil_mode: bool = False
) -> list[Window]:
    """A window for each axis. `padding` is one amount, one for each axis, or all leading and then all trailing."""
    rank, amounts = len(sizes), list(amounts_of(padding, "padding"))
    if len(amounts) not in (1, rank, 2 * rank):
        raise HidetValueError(f"the padding of {rank} axes must be one number, {rank} or {2 * rank}, not {amounts}")
    amounts *= 2 * rank // len(amounts)
    extents = per_axis(kernel, rank, "kernel")
    if any(isinstance(extent, int) and extent < 1 for extent in extents):
        raise HidetValueError(f"the kernel's sizes must be positive, not {list(extents)}")
    strides, gaps = _steps(stride, rank, "stride"), _steps(dilations, rank, "dilations")
    return [
        Window(size, extents[axis], strides[axis], gaps[axis], amounts[axis], amounts[rank + axis], bool(ceil_mode))
        for axis, size in enumerate(sizes)
    ]


def window_attributes(windows: Sequence[Window]) -> dict[str, object]:
    return {
        "stride": tuple(window.stride for window in windows),
        "dilations": tuple(window.dilation for window in windows),
        "padding": (*(window.leading for window in windows), *(window.trailing for window in windows)),
    }


def read_tap(
    x: TensorNode,
    outer: Sequence[Dim],
    windows: Sequence[Window],
    outputs: Sequence[Expr],
    taps: Sequence[Expr],
    fill: ExprLike,
) -> Expr:
    """The element of `x[outer]` under one tap of one window, or `fill` where there is none."""
    positions = [window.position(output, tap) for window, output, tap in zip(windows, outputs, taps, strict=True)]
    return if_then_else(logical_and(*map(Window.contains, windows, positions)), x[*outer, *positions], fill)
