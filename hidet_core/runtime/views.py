"""Other forms of a compiled graph, which plugins provide."""

from collections.abc import Callable
from typing import Any

from attrs import frozen

from hidet_core.errors import PluginError
from hidet_core.plugin.registry import Hook, registry
from hidet_core.runtime.signature import TensorSpec
from hidet_core.runtime.variant import Variant
from hidet_core.tensor.device import Device


@frozen
class GraphMeta:
    """What a compiled graph takes and gives, and what it was built for."""

    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    device: Device
    archs: list[str]
    num_kernels: int


@frozen
class GraphView:
    """`make(variant, device, threads)` gives the value of the `CompiledGraph` property `name`."""

    name: str
    make: Callable[[Variant, Device, int], Any]


VIEWS = Hook.of("register_graph_view", GraphView)


def find_view(name: str) -> GraphView:
    for view in VIEWS.records():
        if view.name == name:
            return view
    reason = registry().explain_absence("lang") or "no installed plugin provides it"
    raise PluginError(f"a compiled graph has no {name}: {reason}")
