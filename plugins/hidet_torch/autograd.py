"""Calls with gradients enabled. They run as inference, and their results refuse `backward`."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule

from hidet_core import UnsupportedError


def refuse_backward(*_: Any) -> NoReturn:
    raise UnsupportedError(
        "hidet is an inference compiler, so there is no backward through a graph that it has compiled; "
        "train with another backend, and run this one under torch.no_grad()"
    )


class _Inferred(torch.autograd.Function):  # type: ignore[misc]
    """Ties `results`, which autograd does not see inside their list, to the tensors that they came from."""

    @staticmethod
    def forward(context: Any, results: list[torch.Tensor], *sources: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(result.detach() for result in results)

    backward = staticmethod(refuse_backward)


def _requires_grad(node: Any) -> bool:
    value = getattr(node, "meta", {}).get("example_value")
    return isinstance(value, torch.Tensor) and bool(value.requires_grad)


def cut_gradients(module: GraphModule) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Detach the graph's inputs, so that no backward is traced. The decorator that it gives marks the outputs."""
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    sources = [position for position, node in enumerate(inputs) if _requires_grad(node)]
    outputs = enumerate(graph.output_node().args[0])
    tracked = [position for position, node in outputs if _requires_grad(node) and node.op != "placeholder"]
    if not sources or not tracked or not torch.is_grad_enabled():
        return lambda run: run
    for source in (inputs[position] for position in sources):
        for user in [user for user in source.users if user.op != "output"]:
            with graph.inserting_before(user):  # in its region, where a weight must be seen to be one
                user.replace_input_with(source, graph.call_method("detach", (source,)))
    module.recompile()

    def decorate(run: Callable[..., Sequence[Any]]) -> Callable[..., Any]:
        def marked(*arguments: Any) -> list[Any]:
            outputs = list(run(*arguments))
            with torch.enable_grad():  # the graph may have turned it off, after it made these
                tied = _Inferred.apply([outputs[at] for at in tracked], *(arguments[at] for at in sources))
            for position, output in zip(tracked, tied, strict=True):
                outputs[position] = output
            return outputs

        return marked

    return decorate
