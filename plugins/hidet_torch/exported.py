"""Whole models, by way of `torch.export`: nothing falls back to torch here."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from attrs import frozen
from torch.export import Dim as ExportDim
from torch.export import ExportedProgram, ShapesCollection
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from hidet_core import Device, FlowGraph, Guards, HidetValueError, Tensor, TensorSpec, UnsupportedError, asarray, symbol
from hidet_core.ir import Dim, as_expr
from hidet_torch.converter import converter_table
from hidet_torch.decompositions import decompositions
from hidet_torch.importer import Importer, describe_failures
from hidet_torch.nodes import attribute, device_of, dtype_of, example, is_arithmetic, is_item
from hidet_torch.sizes import Sizes


def export(
    module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], free: Sequence[tuple[Any, Sequence[int]]]
) -> ExportedProgram:
    """Trace `module`. `free` pairs some of the tensors among the arguments with their symbolic axes."""
    shapes = ShapesCollection()
    for tensor, axes in free:
        shapes[tensor] = dict.fromkeys(axes, ExportDim.DYNAMIC)
    try:
        # Otherwise torch takes every symbolic size to be 2 or more, and leaves no guard where the model asks.
        with torch.no_grad(), torch.fx.experimental._config.patch(backed_size_oblivious=True):
            return torch.export.export(module, tuple(args), dict(kwargs), dynamic_shapes=shapes if free else None)
    except Exception as error:
        summary = "\n".join(str(error).strip().splitlines()[:3])
        raise HidetValueError(f"torch.export cannot trace this {type(module).__name__}: {summary}") from error


def _plain(value: Any) -> Any:
    """A model's own containers as dicts and tuples."""
    if isinstance(value, int | None):
        return value
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    items = value if isinstance(value, list | tuple) else pytree.tree_leaves(value)
    return (list if isinstance(value, list) else tuple)(map(_plain, items))


@frozen
class Conversion:
    """`graph` gives the model's tensors, then the new values of the inputs in `written`.

    `structure` is what the model returns, with each tensor's position among the outputs in its place.
    """

    graph: FlowGraph
    structure: Any
    written: list[str]


class Exported:
    """An exported program as a functional ATen graph. `inputs` are the placeholders of the caller's tensors."""

    def __init__(self, program: ExportedProgram) -> None:
        self._converters = converter_table()
        self._program = program.run_decompositions(decompositions(self._converters))
        placeholders = self._program.graph.find_nodes(op="placeholder")
        specs = dict(zip(placeholders, self._program.graph_signature.input_specs, strict=True))
        self._targets = {node: spec.target for node, spec in specs.items() if spec.kind != InputKind.USER_INPUT}
        self.inputs = [n for n in placeholders if n not in self._targets and isinstance(example(n), torch.Tensor)]

    def declared(self) -> list[TensorSpec]:
        """The inputs, with each symbolic size named after the first axis that has it."""
        names: dict[Any, Dim] = {}
        for node in self.inputs:
            for axis, size in enumerate(example(node).shape):
                for name in size.node.expr.free_symbols if isinstance(size, torch.SymInt) else ():
                    names.setdefault(name, symbol([f"{node.name}_dim{axis}"]).shape[0])
        sizes = Sizes(names)
        return [
            TensorSpec(node.name, dtype_of(example(node).dtype), sizes.shape(example(node))) for node in self.inputs
        ]

    def convert(self, inputs: Sequence[Tensor], device: Device, weights: Mapping[str, Tensor]) -> Conversion:
        """Trace on the symbols `inputs`. `weights` take the place of the program's own, by name."""
        given, state = dict(zip(self.inputs, inputs, strict=True)), self._program.state_dict | self._program.constants

        def operand(node: Node) -> Tensor:
            if node in given:
                return given[node]
            if node.op != "get_attr" and node not in self._targets:  # the result of a node that was refused
                return symbol(sizes.shape(example(node)), dtype_of(example(node).dtype), device)
            name = self._targets.get(node)
            value = attribute(node) if name is None else weights.get(name, state[name])
            return asarray(value, device=device)

        for node in self.inputs:
            if (place := device_of(example(node))).kind != device.kind:
                raise HidetValueError(f"the model was traced on {place}; move it and its inputs to {device} first")
        sizes, guards = self._sizes(given)
        importer = Importer(self._converters, sizes, operand)
        self._convert_nodes(importer)
        return self._finish(importer, given, guards)

    def _sizes(self, given: Mapping[Node, Tensor]) -> tuple[Sizes, Guards]:
        """The caller's sizes for torch's symbols, and all that torch assumed of those."""
        axes = [(n, *sizes) for n, x in given.items() for sizes in zip(example(n).shape, x.shape, strict=True)]
        symbolic = [(theirs.node, ours) for _, theirs, ours in axes if isinstance(theirs, torch.SymInt)]
        symbols = {theirs.expr: ours for theirs, ours in reversed(symbolic) if theirs.expr.is_Symbol}
        for theirs, ours in symbolic:  # a size such as 2 * n + 1 may be all that tells n
            if len(unknown := theirs.expr.free_symbols - symbols.keys()) == 1:
                offset, slope = theirs.expr.as_coeff_Add()
                symbols[unknown.pop()] = (ours - int(offset)) // int(slope.as_coeff_Mul()[0])
        sizes, guards = Sizes(symbols), Guards()
        for node, theirs, ours in axes:
            reason = f"the model was traced for {node.name!r} of shape {list(example(node).shape)}"
            guards.require(as_expr(sizes.number(theirs)) == ours, f"{reason}, not {list(given[node].shape)}")
        assumed = [guard.expr for guard in symbolic[0][0].shape_env.guards] if symbolic else []
        for name, bounds in self._program.range_constraints.items():
            # A lower bound of 2 stands for none, as in torch's own check.
            assumed += [name >= bounds.lower] * bool(bounds.lower > 2) + [
                name <= bounds.upper
            ] * bounds.upper.is_Integer
        for condition in assumed:
            condition = symbolic[0][0].shape_env.replace(condition) if symbolic else condition
            if condition.free_symbols <= symbols.keys():
                guards.require(sizes.expression(condition), "torch traced the model under a condition on its sizes")
        return sizes, guards

    def _convert_nodes(self, importer: Importer) -> None:
        failures = []
        for node in self._program.graph.nodes:
            if node.op == "call_function" and not is_item(node) and not is_arithmetic(node):
                try:
                    importer.convert(node)
                except UnsupportedError as error:
                    failures.append((node, str(error)))
        if failures:
            remedy = "torch.compile(backend='hidet') would run them in eager torch"
            raise UnsupportedError(f"these operators cannot be converted ({remedy}):\n{describe_failures(failures)}")

    def _finish(self, importer: Importer, given: Mapping[Node, Tensor], guards: Guards) -> Conversion:
        outputs: list[Tensor] = []
        leaves: list[int | None] = []
        written: dict[str, Tensor] = {}
        returned = self._program.graph.output_node().args[0]
        for node, spec in zip(returned, self._program.graph_signature.output_specs, strict=True):
            if spec.kind == OutputKind.USER_INPUT_MUTATION:
                written[spec.target] = importer.tensor(node)
            elif spec.kind != OutputKind.USER_OUTPUT:
                raise UnsupportedError(f"the model writes to its own {spec.target!r}, which needs torch.compile")
            elif node is None:
                leaves.append(None)
            elif isinstance(node, Node) and isinstance(example(node), torch.Tensor):
                leaves.append(len(outputs))
                outputs.append(importer.tensor(node))
            else:
                raise UnsupportedError(f"the model must return tensors, not the number {node}")
        structure = _plain(pytree.tree_unflatten(leaves, self._program.call_spec.out_spec))

        graph = FlowGraph([*outputs, *written.values()], list(given.values()))
        graph.input_names = [node.name for node in given]
        for path, position in pytree.tree_leaves_with_path(structure):
            if position is not None and path and isinstance(path[0], pytree.MappingKey):
                graph.output_names[position] = ".".join(str(getattr(key, "key", None) or key.idx) for key in path)
        graph.output_names[len(outputs) :] = [f"{name}_updated" for name in written]
        graph.guards = tuple(dict.fromkeys([*guards, *importer.guards, *graph.guards]))
        return Conversion(graph, structure, list(written))
