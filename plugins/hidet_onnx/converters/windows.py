"""Convolutions and pools. Pads are all the leading amounts, then all the trailing ones, as in `hidet_ops`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from attrs import frozen

import hidet_ops as ops
from hidet_core import HidetValueError, Tensor
from hidet_core.ir import Dim, as_dim, ceil_div, primitives
from hidet_onnx.converter import OnnxConverter
from hidet_onnx.converters.arguments import choice, per_channel, ranked
from hidet_onnx.node import OnnxNode


def _listed(node: OnnxNode, name: str, length: int, least: int) -> list[int]:
    """A list with a value for each axis. `least` is also the default."""
    values: list[int] = node.attribute(name, None) or [least] * length
    if len(values) != length or min(values) < least:
        raise HidetValueError(f"{name} must be {length} numbers of {least} or more, not {values}")
    return values


@frozen
class _Window:
    kernel: Sequence[Dim]
    strides: list[int]
    dilations: list[int]
    pads: list[int]
    auto_pad: str

    @staticmethod
    def of(node: OnnxNode, x: Tensor, kernel: Sequence[Dim]) -> "_Window":
        rank = ranked(x, 3).ndim - 2
        stated = node.attribute("kernel_shape", kernel)
        if len(kernel) != rank or list(stated) != list(kernel):
            raise HidetValueError(
                f"the kernel {list(kernel)} (kernel_shape {list(stated)}) does not suit {x.signature()}"
            )
        auto_pad = choice(node, "auto_pad", ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
        pads = _listed(node, "pads", 2 * rank, 0)
        if auto_pad != "NOTSET" and any(pads):
            raise HidetValueError(f"it sets both pads={pads} and auto_pad={auto_pad!r}")
        return _Window(kernel, _listed(node, "strides", rank, 1), _listed(node, "dilations", rank, 1), pads, auto_pad)

    @property
    def same(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def reach(self, axis: int, count: Dim) -> Dim:
        """How many cells `count` windows span."""
        return as_dim((count - 1) * self.strides[axis] + (self.kernel[axis] - 1) * self.dilations[axis] + 1)

    def shared_out(self, totals: Sequence[Dim]) -> list[Dim]:
        """Pads that add up to `totals`. An odd cell goes at the end under SAME_UPPER, and at the start otherwise."""
        totals = [as_dim(primitives.max(total, 0)) for total in totals]
        halves, rests = [as_dim(total // 2) for total in totals], [ceil_div(total, 2) for total in totals]
        return halves + rests if self.auto_pad == "SAME_UPPER" else rests + halves

    def padding(self, x: Tensor) -> Sequence[Dim]:
        if not self.same:
            return self.pads
        sizes = enumerate(x.shape[2:])
        return self.shared_out([self.reach(i, ceil_div(size, self.strides[i])) - size for i, size in sizes])


def _with_bias(node: OnnxNode, y: Tensor) -> Tensor:
    return ops.add(y, per_channel(node.input(2), y)) if node.has(2) else y


def convolution_settings(node: OnnxNode, x: Tensor, weight: Tensor) -> dict[str, Any]:
    """The keyword arguments of `ops.conv`."""
    window = _Window.of(node, x, weight.shape[2:])
    groups, padding = node.attribute("group"), window.padding(x)
    return {"stride": window.strides, "dilations": window.dilations, "groups": groups, "padding": padding}


def _conv(node: OnnxNode) -> Tensor:
    x, weight = node.input(0), node.input(1)
    return _with_bias(node, ops.conv(x, weight, **convolution_settings(node, x, weight)))


def _conv_transpose(node: OnnxNode) -> Tensor:
    x, weight = node.input(0), node.input(1)
    window, sizes = _Window.of(node, x, weight.shape[2:]), x.shape[2:]
    padding: Sequence[Dim] = window.pads
    extra: Sequence[Dim] = _listed(node, "output_padding", len(sizes), 0)
    if node.has("output_shape") or window.same:
        wanted = node.attribute("output_shape", [size * step for size, step in zip(sizes, window.strides, strict=True)])
        if len(wanted) not in (len(sizes), x.ndim):
            raise HidetValueError(f"output_shape {wanted} does not suit {x.signature()}")
        surplus = [window.reach(i, sizes[i]) + extra[i] - size for i, size in enumerate(wanted[-len(sizes) :])]
        padding = window.shared_out(surplus)
        # An output longer than the windows reach is extended at its end.
        extra = [as_dim(cells + primitives.max(-over, 0)) for cells, over in zip(extra, surplus, strict=True)]
    y = ops.conv_transpose(
        x,
        weight,
        stride=window.strides,
        padding=padding,
        groups=node.attribute("group"),
        output_padding=extra,
        dilations=window.dilations,
    )
    return _with_bias(node, y)


def _pool(node: OnnxNode, function: Callable[..., Tensor]) -> Tensor:
    x = node.input(0)
    window = _Window.of(node, x, node.attribute("kernel_shape"))
    # Under auto_pad, the standard's formulas for the two modes give the same size.
    ceil_mode = bool(node.attribute("ceil_mode", 0)) and window.auto_pad == "NOTSET"
    return function(x, window.kernel, window.strides, window.padding(x), ceil_mode, dilations=window.dilations)


def _max_pool(node: OnnxNode) -> Tensor:
    node.ignore("storage_order")  # it concerns only the indices, which are refused where they are read
    return _pool(node, ops.max_pool)


def _average_pool(node: OnnxNode) -> Tensor:
    return _pool(node, partial(ops.avg_pool, count_include_pad=bool(node.attribute("count_include_pad", 0))))


def _global_pool(function: Callable[[Tensor, list[int], bool], Tensor], node: OnnxNode) -> Tensor:
    x = ranked(node.input(0), 3)
    return function(x, list(range(2, x.ndim)), True)


CONVERTERS = [
    OnnxConverter("AveragePool", _average_pool),
    OnnxConverter("Conv", _conv),
    OnnxConverter("ConvTranspose", _conv_transpose),
    OnnxConverter("GlobalAveragePool", partial(_global_pool, ops.mean)),
    OnnxConverter("GlobalMaxPool", partial(_global_pool, ops.max)),
    OnnxConverter("MaxPool", _max_pool),
]
