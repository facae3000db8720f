"""Compute each distinct value once."""

from collections.abc import Mapping

import numpy as np

from hidet_core import Device, FlowGraph, Operator, PassContext, Tensor, known_values
from hidet_core.ir import structure


def _exactly(value: object) -> object:
    """A key that is stricter than `==`, to which 0.0 is -0.0 and 1 is 1.0 and True. Unknown kinds go by identity."""
    match value:
        case int() | float() | str() | np.generic() | Device():
            return type(value), repr(value)
        case list() | tuple():
            return tuple(map(_exactly, value))
        case Mapping():
            return frozenset((_exactly(name), _exactly(item)) for name, item in value.items())
    return id(value)  # expressions and dtypes are interned


def _definition(op: Operator) -> object:
    """What `op` computes. A stranger's operator may have a parameter that it does not list among its attributes."""
    if op.task is None:
        return tuple((_exactly(y.shape), y.dtype) for y in op.outputs)
    return type(op.task), _exactly(op.task.attrs), structure([op.task.inputs, op.task.outputs])


def merge_subexpressions(graph: FlowGraph, context: PassContext) -> FlowGraph:
    """Merge equal literals, and operators that do the same to the same inputs. Weights are never compared."""
    new: dict[Tensor, Tensor] = {}
    literals: dict[object, Tensor] = {}
    for x in graph.usage_count:
        if not x.is_symbolic() and known_values(x) is not None:
            new[x] = literals.setdefault((x.dtype, x.shape, x.device, x.cpu().numpy().tobytes()), x)
    changed = len(literals) < len(new)

    similar: dict[object, Operator] = {}
    equal: dict[object, Operator] = {}
    sources: dict[Operator, list[str]] = {}
    for op in graph.nodes:
        kept = clone = op.with_inputs([new.get(x, x) for x in op.inputs])
        key = type(op), tuple(clone.inputs), _exactly(op.attrs)
        # Definitions are slow to describe, so they are compared only where all else agrees.
        if not op.effectful and (first := similar.setdefault(key, clone)) is not clone:
            equal.setdefault((key, _definition(first)), first)
            kept = equal.setdefault((key, _definition(clone)), clone)
        changed |= kept is not clone
        sources.setdefault(kept, []).extend(op.sources)
        new.update(zip(op.outputs, kept.outputs, strict=True))
    for kept, names in sources.items():
        kept.sources = tuple(dict.fromkeys(names))
    return graph.with_outputs([new.get(y, y) for y in graph.outputs]) if changed else graph
