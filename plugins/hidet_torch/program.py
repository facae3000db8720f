"""From an ATen graph to a callable: partition and build it, or find that in the cache, and link the steps.

A cache entry is a folder with one saved build for each region, without weights, and `steps.json`.
"""

import contextlib
import itertools
import json
import operator
import os
import warnings
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from hidet_core import HidetError, UnsupportedError, build_fingerprint, cached, compile
from hidet_torch.collectives import is_handle
from hidet_torch.config import DynamoConfig, FallbackWarning, pass_context
from hidet_torch.importer import describe_failures
from hidet_torch.nodes import attribute, example, is_literal
from hidet_torch.overlap import refusing_overlap
from hidet_torch.partition import WRITE, Draft, is_negative, partition
from hidet_torch.region import Region, argument_names
from hidet_torch.sizes import settled

_FORMAT = "1"
_STEPS = "steps.json"


def describe(value: Any) -> str:
    """All of an example value that can bear on a build."""
    if not isinstance(value, torch.Tensor):
        return "a handle" if is_handle(value) else repr(value)
    strides = (value.stride(), value.storage_offset()) if value.layout == torch.strided else value.layout
    return f"{value.dtype}{list(map(settled, value.shape))}{strides}{value.device}"


def environment(values: Iterable[Any], settings: DynamoConfig) -> list[str]:
    """The part of a cache key that is not the graph."""
    key = [_FORMAT, torch.__version__, repr(settings["strict"])]
    for device in sorted({"cpu", *(str(value.device) for value in values if isinstance(value, torch.Tensor))}):
        with contextlib.suppress(HidetError):  # with no back end for it, nothing is built for it
            key.append(build_fingerprint(device))
    return [*key, os.urandom(16).hex()] if settings["dump_graph_ir"] else key


def _line(node: Node, weights: Collection[Node]) -> str:
    values = list(map(describe, tree_leaves(example(node))))
    if is_literal(node):
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            values += [describe(attribute(node)), repr(attribute(node).tolist())]
    negative = node.op == "placeholder" and is_negative(example(node))
    target = node._pretty_print_target(node.target)  # a Python function would print its address
    return f"{node.name} = {target}{node.args}{node.kwargs}: {values} {node in weights} {negative}"


def _new_folder(parent: Path) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        with contextlib.suppress(FileExistsError):
            (folder := parent / f"graph_{number}").mkdir()
            break
    return folder


def _build(draft: Draft, folder: Path, settings: DynamoConfig) -> None:
    with pass_context() as context:
        if settings["dump_graph_ir"]:
            context.save_graph_instrument(_new_folder(Path(settings["dump_graph_ir"])))
        built = compile(draft.graph, device=draft.graph.outputs[0].device, donate=draft.donate)
    built.save(folder / draft.record["file"], save_source=False)


def _fill(graph: Graph, weights: Collection[Node], settings: DynamoConfig, folder: Path) -> None:
    parts = partition(graph, weights)
    fallbacks = describe_failures(parts.fallbacks)
    if fallbacks and settings["strict"]:
        raise UnsupportedError(f"strict is set, and these operators would have to run in eager torch:\n{fallbacks}")
    for step in parts.steps:
        if isinstance(step, Draft):
            _build(step, folder, settings)
    steps = [step.record if isinstance(step, Draft) else step.name for step in parts.steps]
    (folder / _STEPS).write_text(json.dumps({"steps": steps, "fallbacks": fallbacks}))


def _call(function: Callable[..., Any]) -> Callable[..., Any]:
    """FX calls a function by its name, which an instance lacks."""

    def region(*arguments: Any) -> Any:
        return function(*arguments)

    return region


class Program:
    """A compiled ATen graph. `run` takes its inputs and gives its outputs.

    `steps` are its regions, and the nodes that run in torch. `constants` are the inputs that it may treat as weights.
    """

    def __init__(self, module: GraphModule, constants: Collection[Node], settings: DynamoConfig) -> None:
        graph = module.graph
        written = {node.args[0] for node in graph.find_nodes(op="call_function", target=WRITE)}
        weights = {*constants, *graph.find_nodes(op="get_attr")} - written
        values = tree_leaves([example(node) for node in graph.nodes])
        key = [*environment(values, settings), *(_line(node, weights) for node in graph.nodes)]
        self.folder = cached("torch", key, lambda folder: _fill(graph, weights, settings, folder))

        entry = json.loads((self.folder / _STEPS).read_text())
        if entry["fallbacks"]:
            warnings.warn(f"these operators run in eager torch:\n{entry['fallbacks']}", FallbackWarning, stacklevel=1)
        self.nodes = {node.name: node for node in graph.nodes}
        self.steps: list[Region | Node] = [
            self.nodes[step] if isinstance(step, str) else Region(step, self.folder, settings["use_cuda_graph"])
            for step in entry["steps"]
        ]
        linked = GraphModule(module, self._link(graph))
        self.run = refusing_overlap(linked.forward, graph.find_nodes(op="placeholder"), written, weights)

    def _link(self, graph: Graph) -> Graph:
        linked = Graph()
        new = {node.name: linked.node_copy(node) for node in graph.nodes if node.op in ("placeholder", "get_attr")}
        for step in [*self.steps, graph.output_node()]:
            if isinstance(step, Region):
                results = linked.call_function(_call(step), tuple(new[name] for name in argument_names(step.record)))
                for position, (name, _) in enumerate(step.record["outputs"]):
                    new[name] = linked.call_function(operator.getitem, (results, position))
            else:
                new[step.name] = linked.node_copy(step, lambda operand: new[operand.name])
        return linked
