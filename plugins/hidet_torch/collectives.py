"""torch.distributed's functional collectives, which are what a DTensor's redistributions are traced to.

Every rank must make the same calls in the same order, even one that has no use for a result. So each host call also
gives a token, which the next one reads, and the last of which is an output of the region.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from hidet_core import Tensor, UnsupportedError, recording
from hidet_core.ir import boolean
from hidet_ops import host_call
from hidet_torch.importer import Importer
from hidet_torch.nodes import dtype_of, example, is_operator

_NAMESPACES = {"_c10d_functional", "_dtensor"}
# Each takes one tensor, and gives another.
_HOST_CALLS = {"all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single", "broadcast"}


def is_communication(node: Node) -> bool:
    """Whether it is the process group's work, which is no fallback wherever it runs."""
    return is_operator(node) and node.target.namespace in _NAMESPACES


class Collectives:
    """Those of one region. `token` has the last one's, if there is any."""

    def __init__(self, importer: Importer) -> None:
        self._importer = importer
        self._made: set[Node] = set()
        self.token: list[Tensor] = []

    def convert(self, node: Node) -> None:
        """Or raise `UnsupportedError`, and torch will make the call between two regions."""
        importer, name = self._importer, node.target.overloadpacket.__name__
        if name == "wait_tensor" and node.args[0] in self._made:  # a host call has waited already
            importer.values[node] = importer.values[node.args[0]]
            return
        if name not in _HOST_CALLS or node.kwargs or node.all_input_nodes != [node.args[0]]:
            raise UnsupportedError("it has no host call")
        if (result := example(node)).device.type != "cpu":
            raise UnsupportedError("a host call would not be in order with the device's streams")
        types = [(importer.sizes.shape(result), dtype_of(result.dtype)), ((), boolean)]
        operands = [importer.tensor(node.args[0]), *self.token]
        with recording([node.name]):
            importer.values[node], *self.token = host_call(
                "torch.collective", operands, types, name=name, arguments=node.args[1:]
            )
        self._made.add(node)


def run(inputs: Sequence[Tensor], outputs: Sequence[Tensor], name: str, arguments: Sequence[Any]) -> None:
    """Among the `arguments` is the group's name, which torch looks up in this process."""
    operators = torch.ops._c10d_functional
    outputs[0].torch().copy_(operators.wait_tensor(getattr(operators, name)(inputs[0].torch(), *arguments)))
    outputs[1].numpy()[...] = True
