"""The entry point of `torch.compile(backend="hidet")`."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import BufferAOTInput, ParamAOTInput, PlainAOTInput
from torch._functorch.aot_autograd import aot_module_simplified
from torch.fx import GraphModule, Node
from torch.nn import functional

from hidet_core import PluginError, UnsupportedError, option
from hidet_torch.autograd import cut_gradients, refuse_backward
from hidet_torch.config import DynamoConfig, pass_context, settings_for
from hidet_torch.converter import converter_table
from hidet_torch.decompositions import decompositions
from hidet_torch.program import Program
from hidet_torch.region import Region, argument_names
from hidet_torch.report import with_report
from hidet_torch.shards import following_updates, is_shard, is_sharded
from hidet_torch.shortcut import Shortcut, find_shortcut, remembered
from hidet_torch.stealing import steal

# Each takes (input, p, training), and the last is its default for `training`.
_DROPOUTS = {
    **dict.fromkeys([functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d], True),
    **dict.fromkeys([functional.alpha_dropout, functional.feature_alpha_dropout], False),
    **dict.fromkeys([torch.dropout, torch.alpha_dropout, torch.feature_dropout, torch.feature_alpha_dropout], True),
}


def _remove_idle_dropout(module: GraphModule) -> None:
    """In eager it returns its very input, so a later write reaches that too. AOTAutograd would make it a copy."""
    for node in [node for node in module.graph.nodes if node.op == "call_function" and node.target in _DROPOUTS]:
        given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
        if given.get("training", given.get("train", _DROPOUTS[node.target])) is False or given.get("p") == 0:
            node.replace_all_uses_with(given["input"])
            module.graph.erase_node(node)
    module.recompile()


def _is_weight(node: Node, value: Any) -> bool:
    """Models write to their buffers, and one that was made in inference mode has no counter to show that."""
    source = getattr(node, "_dynamo_source", None)
    is_buffer = isinstance(value, torch.Tensor) and "._buffers[" in getattr(source, "name", "")
    return isinstance(value, torch.nn.Parameter) or (is_buffer and not value.is_inference())


class _Tracing:
    """Dynamo's graph, taken through AOTAutograd when that is first needed."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any], settings: DynamoConfig) -> None:
        self._module, self._inputs, self._settings = module, inputs, settings
        placeholders = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
        self.constants = [position for position, pair in enumerate(placeholders) if _is_weight(*pair)]
        self._shortcut: tuple[Shortcut, Path] | None = None
        self.steps: list[Region | Node] = []
        self.positions: dict[str, int] = {}

    @cached_property
    def run(self) -> Callable[..., Any]:
        if not (converters := converter_table()):
            raise PluginError("the backend needs the plugin 'torch', which is not enabled; see `hidet plugins`")
        compiled: Callable[..., Any] = aot_module_simplified(
            self._module,
            self._inputs,
            fw_compiler=self._compile_aten,
            bw_compiler=refuse_backward,
            decompositions=decompositions(converters),
            keep_inference_input_mutations=True,
        )
        return compiled

    def shortcut(self) -> tuple[Shortcut, Path] | None:
        _ = self.run
        return self._shortcut

    def _compile_aten(self, aten: GraphModule, _: Sequence[Any]) -> Callable[[list[Any]], Any]:
        origins = {node: node.meta.get("desc") for node in aten.graph.find_nodes(op="placeholder")}
        self.positions = {node.name: to.idx for node, to in origins.items() if isinstance(to, PlainAOTInput)}
        shards = {node.name: to.base.idx for node, to in origins.items() if is_shard(to)}
        constants, owned, sources = set(self.constants), ParamAOTInput | BufferAOTInput, self.positions | shards
        weights = [n for n, to in origins.items() if sources.get(n.name) in constants or isinstance(to, owned)]
        program = Program(aten, weights, self._settings)
        self.steps = program.steps

        # Anything that AOTAutograd would do after a call shows as another output, except for switching gradients.
        outputs, context = aten.graph.output_node().args[0], torch._guards.TracingContext.try_get()
        alike = len(outputs) == len(self._module.graph.output_node().args[0])
        keeps_mode = context is not None and context.fw_metadata.grad_enabled_mutation is None
        if alike and keeps_mode and (shortcut := find_shortcut(program.steps, self.positions, outputs)):
            self._shortcut = shortcut, program.folder
        run = with_report(aten, program.run) if self._settings["correctness_report"] else program.run

        def boxed(arguments: list[Any]) -> Any:
            return run(*arguments)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed


def _steal(steps: Sequence[Region | Node], given: Mapping[str, Any]) -> None:
    """Free the inputs that the steps read only as weights."""
    regions = [step for step in steps if isinstance(step, Region) and set(step.record["weights"]) <= given.keys()]
    needed = set()
    for step in steps:
        if isinstance(step, Region):
            needed |= set(argument_names(step.record)) - set(step.record["weights"] if step in regions else ())
        else:
            needed |= {operand.name for operand in step.all_input_nodes}
    leaving = {id(given[name]): given[name] for r in regions for name in r.record["weights"] if name not in needed}
    for region in regions:
        region.weights.pin([given[name] for name in region.record["weights"]], leaving)
    steal(leaving.values())


def backend(
    module: GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compile one graph of Dynamo's, whose example `inputs` are the real ones."""
    settings = settings_for(mode, options)
    if settings["print_input_graph"]:
        module.print_readable()
    _remove_idle_dropout(module)
    mark_outputs = cut_gradients(module)
    tracing = _Tracing(module, inputs, settings)
    sharded = [position for position in tracing.constants if is_sharded(inputs[position])]
    if sharded and settings["steal_weights"]:
        raise UnsupportedError("steal_weights cannot free the shard of a DTensor; leave it off for this model")
    with pass_context(settings), option.context():
        if settings["search_space"]:
            option.search_space(settings["search_space"])
        shortcut = None
        if not settings["correctness_report"]:
            shortcut = remembered(module, inputs, tracing.constants, settings, tracing.shortcut)
        run = shortcut or following_updates(tracing.run, sharded)
    if settings["steal_weights"]:
        steps, positions = tracing.steps, tracing.positions
        if shortcut:
            steps = [shortcut.region]
            positions = dict(zip(argument_names(shortcut.region.record), shortcut.arguments, strict=True))
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            _steal(steps, {name: inputs[position] for name, position in positions.items()})
    return mark_outputs(run)
