"""cuDNN as a target for partitioning. The library itself is loaded only when a graph asks for it."""

from hidet_core import FlowGraph, hookimpl
from hidet_offload import PatternTable, partition

__all__ = ["partition_for_cudnn"]


def partition_for_cudnn(graph: FlowGraph) -> FlowGraph:
    """The optimised `graph`, with all that cuDNN can run cut out as composites. It needs no cuDNN and no GPU."""
    return partition(graph, ["cudnn"])


@hookimpl(optionalhook=True)
def register_pattern_table() -> list[PatternTable]:
    from hidet_cudnn.table import TABLE  # noqa: PLC0415 - entry modules are light

    return [TABLE]
