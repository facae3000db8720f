"""Replace operators whose results are known while compiling. Work on weights is left to the prepare plan."""

import numpy as np

import hidet_ops as ops
from hidet_core import FlowGraph, Operator, PassContext, Tensor, asarray, known_values
from hidet_core.ir import Const

# A kernel picks each element of `from_values` from a tree of choices, which pays only for the likes of a shape.
_MAX_SYMBOLIC_VALUES = 16


def _folded(y: Tensor) -> Tensor | None:
    values = known_values(y)
    if values is None:
        return None
    shape = [size for size in y.shape if isinstance(size, int)]
    numbers = [value.value for value in values if isinstance(value, Const)]
    if len(numbers) == len(values):
        literal = asarray(np.array(numbers, y.dtype.numpy).reshape(shape), device=y.device)
        return None if known_values(literal) is None else literal  # a larger one would be taken for a weight
    if not y.op.inputs or len(values) > _MAX_SYMBOLIC_VALUES:
        return None
    return ops.from_values(values, shape, y.dtype, y.device)


def fold_constants(graph: FlowGraph, context: PassContext) -> FlowGraph:
    """Arithmetic on literals becomes a literal, and arithmetic on sizes one operator with no inputs."""

    def fold(op: Operator, inputs: list[Tensor]) -> list[Tensor] | None:
        folded = [value for y in op.outputs if (value := _folded(y)) is not None]
        return folded if folded and len(folded) == len(op.outputs) else None

    return graph.transform(fold)
