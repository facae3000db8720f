"""Depthwise convolution, and grouped convolution whose groups are narrower than a vector. The lanes are channels.

    parallel over the lines of the output
        for each strip of pixels, and each vector of channels:        the strip's sums stay in registers
            for each line of the window that is not padding:
                load each input pixel once, and add it into every sum whose window holds it

In a group of `members` channels, filter `f` meets channel `f ^ r` for each `r` below `members`: a fixed shuffle of
the loaded vector, so that no lane is wasted.
"""

from typing import Any

import hidet_ops as ops
from hidet_core import Operator, Schedule, Target, Task, Tensor, TensorNode, compute, input_like, reduce
from hidet_core.ir import Dim, Expr, ceil_div, provable
from hidet_cpu_schedules.geometry import Geometry, fixed, is_inside, read_padded
from hidet_cpu_schedules.sharing import minimum
from hidet_lang import Script, fma, grid, inline, register_tensor, script, shuffle, vload, vstore
from hidet_lang.types import f32

# Enough sums to hide the latency of a multiply-add.
_PIXELS_PER_STRIP = 8


class RotatedWeightsOp(Operator):
    """[filters, members, *kernel] as [*kernel, members, filters], in the order in which the shuffles need them."""

    def __init__(self, weight: Tensor) -> None:
        w = input_like(weight, "weight")
        filters, members, *kernel = w.shape
        y = compute(
            "y", [*kernel, members, filters], lambda *i: w[i[-1], _partner(i[-1], i[-2], members) % members, *i[:-2]]
        )
        super().__init__([weight], {}, Task("pack", [w], [y]))


def _partner(channel: Expr, turn: Expr, members: Dim) -> Any:
    return channel if members == 1 else channel ^ turn


class DepthwiseConvTask(Task):
    def __init__(self, x: TensorNode, w: TensorNode, geometry: Geometry) -> None:
        def element(n: Expr, *indices: Expr) -> Expr:
            *outputs, c = indices

            def term(*taps: Expr) -> Any:
                pixel = geometry.pixel(outputs, taps[:-1])
                return read_padded(x, n, pixel, _partner(c, taps[-1], w.shape[-2])) * w[*taps, c]

            return reduce(w.shape[:-1], term, "sum")

        y = compute("y", geometry.shape, element)
        super().__init__("depthwise_conv", [x, w], [y], attributes={"geometry": geometry})


class DepthwiseConvOp(Operator):
    def __init__(self, x: Tensor, weights: Tensor, geometry: Geometry) -> None:
        task = DepthwiseConvTask(input_like(x, "x"), input_like(weights, "weights"), geometry)
        super().__init__([x, weights], task.attrs, task)


def suits_depthwise(w: Tensor, geometry: Geometry, target: Target) -> bool:
    (filters, members), lanes = fixed(w.shape[:2]), target.lanes(f32)
    narrow = members == 1 or (members < lanes and lanes % members == 0 and filters == members * geometry.groups)
    return geometry.groups > 1 and narrow


def depthwise_conv(x: Tensor, w: Tensor, geometry: Geometry) -> Tensor:
    if (copies := geometry.shape[-1] // x.shape[-1]) != 1:  # several filters read each channel
        x = ops.broadcast(ops.unsqueeze(x, -1), [*x.shape, copies]).reshape([*x.shape[:-1], geometry.shape[-1]])
    return DepthwiseConvOp(x, RotatedWeightsOp(w).outputs[0], geometry).outputs[0]


def _strip_length(width: Dim) -> int:
    """The longest that divides a short line about evenly."""
    if not isinstance(width, int) or width == 0:
        return _PIXELS_PER_STRIP
    return -(-width // -(-width // _PIXELS_PER_STRIP))


def _implement(task: DepthwiseConvTask, target: Target, strip: int | None = None) -> Script:
    (x, w), (y,), lanes = task.inputs, task.outputs, target.lanes(f32)
    geometry: Geometry = task.attrs["geometry"]
    *lines, width, channels = y.shape
    *window, taps, members, _ = fixed(w.shape)
    length, stride, dilation = strip or _strip_length(width), geometry.stride[-1], geometry.dilations[-1]
    # For each input pixel under a strip, counted from the first: the sums that it joins, and through which tap.
    uses: dict[int, list[tuple[int, int]]] = {}
    for offset, p, tap in sorted((p * stride + t * dilation, p, t) for p in range(length) for t in range(taps)):
        uses.setdefault(offset, []).append((p, tap))

    @inline
    def add_line(sums: TensorNode, source: list[Any], first: Expr, line: list[Any], c: Expr, count: Dim) -> None:
        for turn in list(range(members)):
            weights = [vload(~w[*line, tap, turn, c], lanes, count) for tap in range(taps)]
            for offset, joined in uses.items():
                if is_inside([first + offset], x.shape[-2:-1]):
                    loaded = vload(~x[*source, first + offset, c], lanes, count)
                    pixel = shuffle(loaded, loaded, [i ^ turn for i in range(lanes)]) if turn else loaded
                    for p, tap in joined:
                        sums[p] = fma(pixel, weights[tap], sums[p])

    @script
    def depthwise() -> None:
        for n, *outputs, part in grid(*lines, ceil_div(width, length), attrs="p" * (len(lines) + 1)):
            first = part * length * stride - geometry.padding[len(window)]
            pixels = length if provable(width % length == 0) else minimum(length, width - part * length)
            for vector in grid(ceil_div(channels, lanes)):
                c = vector * lanes
                count = lanes if provable(channels % lanes == 0) else minimum(lanes, channels - c)
                sums, tile = register_tensor(f32.vector(lanes), [length]), register_tensor(f32, [length, lanes])
                for p in list(range(length)):
                    sums[p] = 0.0
                for line in grid(window):
                    source = geometry.pixel(outputs, line)
                    if is_inside(source, x.shape[1:-2]):
                        add_line(sums, [n, *source], first, line, c, count)
                for p in list(range(length)):
                    vstore(~tile[p, 0], sums[p])
                for p, j in grid(pixels, count, attrs=".v"):
                    y[n, *outputs, part * length + p, c + j] = tile[p, j]

    return depthwise


SCHEDULE = Schedule(
    "depthwise_conv",
    "cpu",
    _implement,
    task=DepthwiseConvTask,
    candidates=lambda task, target, space: [{"strip": strip} for strip in ((4, 14), (2, 4, 6, 10, 12, 14))[space > 1]],
)
