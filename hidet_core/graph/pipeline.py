"""How operators and graphs reach the compiler, which lies on the floor above them."""

from collections.abc import Callable
from typing import Any

from attrs import frozen

from hidet_core.plugin.registry import Hook
from hidet_core.runtime.compiled_graph import CompiledGraph
from hidet_core.tensor.tensor import Tensor


@frozen
class Pipeline:
    """`build` compiles a `FlowGraph`, with a search `space=`; `execute` runs one `Operator` on its concrete inputs.

    `replay` traces a `ControlOp` anew.
    """

    build: Callable[..., CompiledGraph]
    execute: Callable[[Any], list[Tensor]]
    replay: Callable[..., list[Tensor]]


_PIPELINES = Hook.of("register_pipeline", Pipeline)


def pipeline() -> Pipeline:
    return _PIPELINES.records()[0]
