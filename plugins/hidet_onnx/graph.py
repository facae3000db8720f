"""A model as plain records. Nothing here refers to a protobuf message, so the ModelProto can be freed."""

from collections.abc import Mapping
from typing import Any

from attrs import frozen

from hidet_core import DataType, Tensor
from hidet_core.ir import Shape


@frozen
class Input:
    """A declared input. `shape` is None where even the rank is left open."""

    name: str
    dtype: DataType
    shape: Shape | None


@frozen(eq=False)
class Node:
    """An empty name among `inputs` or `outputs` is an optional one left out. `defaults` come from the schema."""

    name: str
    domain: str
    op_type: str
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    defaults: Mapping[str, Any]


@frozen(eq=False)
class Graph:
    """Each node follows those that it reads. An input that is also an initialiser has that as its default."""

    inputs: Mapping[str, Input]
    initializers: dict[str, Tensor]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
