"""The one import of a higher layer: `FlowGraph.build`, and an operator on concrete tensors, need the whole compiler."""

from typing import Any


def compiler() -> Any:
    from hidet_core.build import eager  # noqa: PLC0415 - it imports this package

    return eager
