"""Channels last, from one convolution to the next."""

from functools import partial

from hidet_core import FlowGraph, GraphPass, PassContext
from hidet_cpu_schedules.conv import convolve_channels_last, has_fast_form
from hidet_ops.layout import carry_channels_last


def _carry_layout(graph: FlowGraph, context: PassContext) -> FlowGraph:
    return carry_channels_last(graph, has_fast_form, partial(convolve_channels_last, target=context.configs["target"]))


CHANNELS_LAST = GraphPass("channels_last", _carry_layout, phase="layout", backend="cpu")
