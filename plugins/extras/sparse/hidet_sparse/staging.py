"""One function for both ways to run: on symbols it traces, and on values it runs a small compiled graph of itself."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from hidet_core import CompiledGraph, Device, PassContext, Tensor, compile, option, recording, symbol, trace_from

Step: TypeAlias = Callable[..., list[Tensor]]


def staged(*signature: str) -> Callable[[Step], Step]:
    """Each of `signature` names the sizes of one tensor. Those are free, so one build serves all; `_` is a fixed one.

    The function takes the tensors by position, where the last may be left out, and hashable settings by keyword.
    """
    names = [each.split() for each in signature]

    def stage(function: Step) -> Step:
        @functools.cache
        def built(types: tuple[Any, ...], device: Device, threads: int, **settings: Any) -> CompiledGraph:
            inputs = [symbol(shape, dtype, device) for shape, dtype in types]
            with recording(["the sparse tensor"]):
                graph = trace_from(function(*inputs, **settings), inputs)
            with PassContext():
                return compile(graph, device=device, space=0)

        @functools.wraps(function)
        def run(*tensors: Tensor, **settings: Any) -> list[Tensor]:
            if any(x.is_symbolic() for x in tensors):
                return function(*tensors, **settings)
            types = tuple(
                (tuple(size if name == "_" else name for name, size in zip(free, x.shape, strict=True)), x.dtype)
                for free, x in zip(names, tensors, strict=False)
            )
            return built(types, tensors[0].device, option.get_num_threads(), **settings).run_async(tensors)

        return run

    return stage
