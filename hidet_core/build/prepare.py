"""Split a graph in two: the work on weights alone, done once, and the work of each run."""

import hashlib
from collections import Counter
from collections.abc import Iterable

from attrs import frozen

from hidet_core.errors import HidetValueError
from hidet_core.graph.control import subgraphs
from hidet_core.graph.flow_graph import FlowGraph
from hidet_core.graph.literals import is_literal
from hidet_core.graph.operator import Operator
from hidet_core.graph.parameters import opaque_constant, parameter_name
from hidet_core.graph.scopes import closed, map_subgraphs, opened
from hidet_core.ir.expr import Load
from hidet_core.ir.fusion import structure
from hidet_core.runtime.weights import Origin
from hidet_core.tensor.tensor import Tensor


@frozen
class Split:
    """`prepare` takes `weights`. In `main`, `stand_ins` take the place of those weights and of `prepare`'s outputs."""

    weights: list[Tensor]
    prepare: FlowGraph
    main: FlowGraph
    stand_ins: list[Tensor]


def _is_cheaper_fused(op: Operator) -> bool:
    """Fills, ranges and broadcasts cost less to compute inside their readers than to store and read back."""
    formula = op.task.formula if op.task else None
    if formula is None:
        return False
    return not op.inputs or (isinstance(formula.value, Load) and op.outputs[0].size > sum(x.size for x in op.inputs))


def _divide(graph: FlowGraph) -> tuple[list[Operator], list[Operator], set[Tensor]]:
    """The operators of each run and those to be run once, both last first; and the tensors that each run reads."""
    each_run = set(graph.outputs)
    once: set[Tensor] = set()
    main_ops, prepare_ops = [], []
    for op in reversed(graph.nodes):
        constant = all(y.is_const for y in op.outputs)
        if not each_run.isdisjoint(op.outputs) and (not constant or _is_cheaper_fused(op)):
            main_ops.append(op)
            each_run.update(op.inputs)
        elif constant:
            once.update(each_run.intersection(op.outputs))
        if not once.isdisjoint(op.outputs):
            prepare_ops.append(op)
            once.update(op.inputs)
    return main_ops, prepare_ops, each_run


def _capture_weights(op: Operator) -> Operator:
    """`op`, taking as further inputs the weights that its subgraphs read, and the results of their work on weights."""
    inner = {name: opened(map_subgraphs(graph, _capture_weights)) for name, graph in subgraphs(op).items()}
    kept = {name: _divide(graph)[0][::-1] for name, graph in inner.items()}
    constants: dict[Tensor, None] = {}
    for name, graph in inner.items():
        made = {y for each in kept[name] for y in each.outputs}
        uses = [x for each in kept[name] for x in each.inputs] + graph.outputs
        constants |= dict.fromkeys(x for x in uses if x.is_const and x not in made and not is_literal(x))
    clone = op.with_inputs([*op.inputs, *constants])
    for name, graph in inner.items():
        new = {x: Tensor(x.shape, x.dtype, x.device) for x in constants}
        inputs, nodes = [*graph.inputs, *new.values()], [each.retrace(new) for each in kept[name]]
        outputs = graph.outputs[len(graph.outputs) - len(op.attrs[name].outputs) :]
        clone.attrs = clone.attrs | {name: graph.reshaped([new.get(y, y) for y in outputs], inputs, nodes)}
    return clone


def split_weights(given: FlowGraph) -> Split:
    graph = opened(map_subgraphs(given, _capture_weights))
    main_ops, prepare_ops, each_run = _divide(graph)
    uses = [x for op in graph.nodes for x in op.inputs] + graph.outputs
    weights = list(dict.fromkeys(x for x in uses if x.storage is not None and not is_literal(x)))
    kept = set(main_ops)
    prepared = [y for op in reversed(prepare_ops) if op not in kept for y in op.outputs if y in each_run]

    def retrace(ops: list[Operator], new: dict[Tensor, Tensor], outputs: list[Tensor]) -> list[Tensor]:
        for op in reversed(ops):
            op.retrace(new)
        return [new.get(y, y) for y in outputs]

    symbols = [Tensor(w.shape, w.dtype, w.device) for w in weights]
    prepare = FlowGraph(retrace(prepare_ops, dict(zip(weights, symbols, strict=True)), prepared), symbols)
    prepare.input_names = [parameter_name(weight) or "" for weight in weights]
    if twice := [name for name, count in Counter(prepare.input_names).items() if name and count > 1]:
        raise HidetValueError(f"the graph has two parameters named {twice[0]!r}")
    stand_ins = [opaque_constant(x) for x in weights + prepared]
    main = graph.with_outputs(retrace(main_ops, dict(zip(weights + prepared, stand_ins, strict=True)), graph.outputs))
    return Split(weights, prepare, closed(main, given), stand_ins)


def origins(split: Split) -> dict[Tensor, Origin]:
    """For each stand-in that operators' definitions alone make from parameters and literals, how it is made.

    No name enters the digest of the work, so it is the same in every graph and every process.
    """

    def origin(work: object, parameters: Iterable[str] = ()) -> Origin:
        return Origin(hashlib.sha256(repr(work).encode()).hexdigest()[:32], tuple(parameters))

    graph = split.prepare
    named = zip(graph.inputs, graph.input_names, strict=True)
    found = {x: origin(x.signature(), [name]) for x, name in named if name}
    found |= {x: origin((x.signature(), x.cpu().numpy().tobytes())) for x in graph.usage_count if is_literal(x)}
    for op in graph.nodes:
        if op.task and not op.task.is_opaque and all(x in found for x in op.inputs):
            names = list(dict.fromkeys(name for x in op.inputs for name in found[x].parameters))
            operands = [(found[x].work, list(map(names.index, found[x].parameters))) for x in op.inputs]
            definition = structure([op.task.inputs, op.task.outputs])
            found |= {y: origin((definition, operands, position), names) for position, y in enumerate(op.outputs)}
    made = zip(split.stand_ins, graph.inputs + graph.outputs, strict=True)
    return {stand_in: found[x] for stand_in, x in made if x in found}
