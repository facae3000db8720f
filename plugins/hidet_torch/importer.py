"""Run the converters over the nodes of a functional ATen graph."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from attrs import evolve
from torch.fx import Node
from torch.utils._pytree import tree_leaves

import hidet_ops as ops
from hidet_core import (
    Device,
    Guard,
    HidetError,
    HidetValueError,
    PluginError,
    Tensor,
    UnsupportedError,
    recording,
)
from hidet_torch.converter import TorchConverter, TorchNode
from hidet_torch.nodes import device_of, dtype_of, example, is_item, is_operator
from hidet_torch.sizes import SYMBOLIC, Sizes


class Importer:
    """Gathers the tensor of each node in `values`. `operand` supplies those of the nodes that it has not converted."""

    def __init__(
        self, converters: Mapping[str, TorchConverter], sizes: Sizes, operand: Callable[[Node], Tensor]
    ) -> None:
        self._converters, self.sizes, self._operand = converters, sizes, operand
        self.values: dict[Node, Tensor] = {}
        self.guards: list[Guard] = []

    def tensor(self, node: Node) -> Tensor:
        if node not in self.values:
            with recording([node.name]):
                self.values[node] = self._operand(node)
        return self.values[node]

    def convert(self, node: Node) -> None:
        """Convert a call, and the nodes that pick its results; or raise `UnsupportedError` and leave them out."""
        self.values.update(self.results(node))

    def results(self, node: Node) -> dict[Node, Tensor]:
        if not is_operator(node) or (converter := self._converters.get(str(node.target))) is None:
            raise UnsupportedError("it has no converter")
        several = isinstance(example(node), list | tuple)
        holders = [(user, user.args[1]) for user in node.users if is_item(user)] if several else [(node, 0)]
        try:
            with recording([node.name]):
                view = self._view(node, {position for _, position in holders})
                results = self._run(converter, view)
                found = {holder: _fitted(view, results, position) for holder, position in holders if view.shapes}
        except (PluginError, UnsupportedError):
            raise
        except HidetError as error:  # torch has accepted the call, so it is our operators that fall short
            raise UnsupportedError(str(error)) from error
        except Exception as error:
            error.add_note(f"while converting the node {node.name!r} ({node.target})")
            raise
        self.guards += [evolve(guard, sources=(node.name,)) for guard in view.guards]
        return found

    def _view(self, node: Node, needed: set[int]) -> TorchNode:
        results = tree_leaves(example(node)) if example(node) is not None else []
        # What a GPU's attention keeps for its backward pass ends in sizes, None, and seeds that are on another device.
        while len(results) > 1 + max(needed, default=0) and len({getattr(x, "device", None) for x in results}) > 1:
            results.pop()
        if not all(isinstance(result, torch.Tensor) for result in results):
            raise UnsupportedError("it gives something that is not a tensor")
        tensors = [x for x in (*results, *map(example, node.all_input_nodes)) if isinstance(x, torch.Tensor)]
        if len(devices := set(map(device_of, tensors))) > 1:
            raise UnsupportedError(f"it spans the devices {' and '.join(sorted(map(str, devices)))}")
        return TorchNode(
            node.name,
            devices.pop() if devices else Device("cpu"),
            tuple(map(self.sizes.shape, results)),
            tuple(dtype_of(result.dtype) for result in results),
            tuple(position in needed for position in range(len(results))),
            node,
        )

    def _run(self, converter: TorchConverter, view: TorchNode) -> list[Any]:
        if view.shapes and all(0 in shape for shape in view.shapes):
            return []
        node, arguments = view.fx, []
        for position, declared in enumerate(node.target._schema.arguments):
            given = node.args[position] if position < len(node.args) else declared.default_value
            arguments.append(self._argument(node.kwargs.get(declared.name, given)))
        result = converter.convert(view, *arguments)
        results = list(result) if isinstance(result, list | tuple) else [result]
        if not all(isinstance(each, Tensor | None) for each in results):
            raise PluginError(f"the converter of {converter.op} must return tensors, not {type(result).__name__}")
        return results

    def _argument(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._argument(item) for item in value]
        if isinstance(value, Node):
            if isinstance(example(value), torch.Tensor) or value.op == "get_attr":
                return self.tensor(value)
            return self._argument(example(value))
        if isinstance(value, complex):
            raise UnsupportedError("complex numbers are not supported")
        if isinstance(value, torch.dtype):
            return dtype_of(value)
        return self.sizes.number(value) if isinstance(value, SYMBOLIC) else value


def _fitted(view: TorchNode, results: list[Any], position: int) -> Tensor:
    """One result, in torch's dtype and under torch's spelling of its shape, which may have other axes of size 1."""
    shape, dtype = view.shapes[position], view.dtypes[position]
    if 0 in shape:
        return ops.full(shape, 0, dtype, view.device)
    result: Tensor | None = results[position] if position < len(results) else None
    if result is None:
        raise UnsupportedError(f"its converter does not give result {position}")
    if result.shape != shape:
        ours, theirs = ([size for size in each if size != 1] for each in (result.shape, shape))
        if ours != theirs and all(isinstance(size, int) for size in ours + theirs):
            raise HidetValueError(f"its converter gave the shape {list(result.shape)}, and torch {list(shape)}")
        result = result.reshape(shape)
    return result.astype(dtype)


def describe_failures(failures: Iterable[tuple[Node, str]]) -> str:
    """A line for each operator and reason, with the first few of its nodes."""
    names: defaultdict[str, list[str]] = defaultdict(list)
    for node, reason in failures:
        origin = node.meta.get("original_aten", node.target)
        within = "" if str(origin) == str(node.target) else f", part of {origin}"
        target = node.target if is_operator(node) else getattr(node.target, "__name__", node.target)
        names[f"{target}{within}: {reason}"].append(node.name)
    return "\n".join(
        f"  {line} ({', '.join(nodes[:3])}{f' and {len(nodes) - 3} more' if nodes[3:] else ''})"
        for line, nodes in names.items()
    )
