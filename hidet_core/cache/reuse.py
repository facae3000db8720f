"""Keep a model's whole build in the cache, so that the next process runs no pass and generates no code.

The weights become parameters, so the entry is small, and serves every model of the same architecture.
"""

import json
from collections.abc import Callable
from pathlib import Path

from hidet_core.cache.fingerprint import build_fingerprint, is_repeatable
from hidet_core.cache.store import cached
from hidet_core.errors import BuildError, HidetError
from hidet_core.graph.attribute_values import encode
from hidet_core.graph.flow_graph import FlowGraph
from hidet_core.graph.literals import is_literal
from hidet_core.graph.operator_names import saved_name
from hidet_core.graph.parameters import has_values, parameter
from hidet_core.graph.scopes import has_control
from hidet_core.passes.graph_pass import PASSES
from hidet_core.passes.resolve import RESOLVE_RULES
from hidet_core.passes.rewrite import REWRITE_RULES
from hidet_core.plugin.registry import registry
from hidet_core.runtime.compiled_graph import CompiledGraph, load_compiled_graph
from hidet_core.runtime.encoding import Encoder
from hidet_core.runtime.signature import TensorSpec
from hidet_core.tensor.device import Device
from hidet_core.tensor.tensor import Tensor

# A graph of fewer operators is built about as quickly as it is loaded.
_FEWEST_OPERATORS = 50
_FILE = "graph.hidet"


def _only_bundled_rules() -> bool:
    """Those never read a weight's values, as another's rule might."""
    plugins = {found.plugin for hook in (PASSES, REWRITE_RULES, RESOLVE_RULES) for found in hook.contributions()}
    return is_repeatable() and all(registry().plugins[name].bundled for name in plugins)


def _description(graph: FlowGraph, constants: list[Tensor]) -> str | None:
    """All of the graph but its weights' values. None if only code can tell what one of its operators does."""
    tensors = [*graph.inputs, *constants, *(y for op in graph.nodes for y in op.outputs)]
    encoder, numbers, nodes = Encoder(), {tensor: i for i, tensor in enumerate(tensors)}, []
    for op in graph.nodes:
        if ":" not in (name := saved_name(type(op))):
            return None
        try:
            attrs = {key: encode(value, encoder, key) for key, value in op.attrs.items()}
        except HidetError:
            return None
        nodes.append([name, [numbers[x] for x in op.inputs], attrs, op.sources])
    types = [encoder.spec(TensorSpec("", x.dtype, x.shape)) for x in tensors]
    literals = [x.cpu().numpy().tobytes().hex() if is_literal(x) else None for x in constants]
    ends = [graph.input_names, graph.output_names, [numbers[y] for y in graph.outputs]]
    return json.dumps([nodes, types, literals, ends, list(map(encoder.guard, graph.guards)), encoder.expressions])


def build_or_reuse(
    graph: FlowGraph, device: Device, settings: object, build: Callable[[FlowGraph], CompiledGraph]
) -> CompiledGraph:
    """`build(graph)`, or what that gave before. The `repr` of `settings` must show all else that `build` depends on."""
    constants = [x for x in graph.usage_count if x.storage is not None]
    worthwhile = len(graph.nodes) >= _FEWEST_OPERATORS and all(map(has_values, constants)) and _only_bundled_rules()
    if not worthwhile or has_control(graph) or (description := _description(graph, constants)) is None:
        return build(graph)

    weights = {f"weight {i}": x for i, x in enumerate(constants) if not is_literal(x)}
    new = {x: parameter(name, x.shape, x.dtype, x.device) for name, x in weights.items()}
    built: list[CompiledGraph] = []

    def fill(folder: Path) -> None:
        for op in graph.nodes:
            op.retrace(new)
        built.append(build(graph.with_outputs([new.get(y, y) for y in graph.outputs])))
        try:
            built[0].save(folder / _FILE)
        except HidetError as error:
            raise OSError(error) from None
        for name, text in built[0].binary.sources.items():
            (folder / name).write_bytes(text)

    try:
        folder = cached("builds", [build_fingerprint(device), str(device), repr(settings), description], fill)
        unbound = built[0] if built else load_compiled_graph(folder / _FILE)
    except BuildError as error:
        if not isinstance(error.__cause__, OSError):
            raise
        # The kernels may be in a cache that cannot be written. If they are not, building says what is wrong with it.
        folder, unbound = None, built[0] if built else build(graph)
    compiled = unbound.bind(weights)
    if folder and not built:  # that of a loaded graph would go when the graph does
        compiled.source_dir = folder
    for variant in compiled._variants:
        variant.preparation = None
    return compiled
