"""Other forms of a compiled graph, which plugins provide."""

from collections.abc import Callable
from typing import Any

from attrs import frozen

from hidet_core.plugin.registry import Hook
from hidet_core.runtime.variant import Variant
from hidet_core.tensor.device import Device


@frozen
class GraphView:
    """`make(variant, device, threads)` gives the value of the `CompiledGraph` property `name`."""

    name: str
    make: Callable[[Variant, Device, int], Any]


VIEWS = Hook.of("register_graph_view", GraphView)
