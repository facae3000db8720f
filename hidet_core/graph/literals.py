"""The values of small tensors that are known while compiling: literals, sizes, and arithmetic on both.

No operator takes part. Each one's own definition is evaluated, on expressions where sizes are symbolic, so a chain
such as Shape, Gather, Mul, Concat folds to `[batch * tokens, 384]`.
"""

import itertools
import weakref
from functools import partial, reduce
from typing import TypeAlias

import numpy as np

from hidet_core.errors import HidetError, UnsupportedError
from hidet_core.graph.operator import Operator
from hidet_core.graph.order import operators_behind
from hidet_core.graph.parameters import has_values
from hidet_core.ir.compute import COMBINERS, GridCompute, combine, identity
from hidet_core.ir.evaluate import evaluate_task
from hidet_core.ir.expr import Const, Expr, Load, Readable, Reduce, cast
from hidet_core.ir.semantics import Array
from hidet_core.ir.shapes import is_static, ravel
from hidet_core.ir.simplifier import simplify
from hidet_core.ir.task import Task
from hidet_core.ir.traverse import height, is_arithmetic, rewrite, substitute
from hidet_core.tensor.tensor import Tensor

Values: TypeAlias = tuple[Expr, ...]

# Beyond these sizes a constant is a weight, whose values no rule may read. Shapes, axes and split sizes are integers.
_MAX_FLOATS = 8
_MAX_INTEGERS = 256
_MAX_WORK = 4096
_MAX_HEIGHT = 40

_known: weakref.WeakKeyDictionary[Tensor, Values | None] = weakref.WeakKeyDictionary()


def is_literal(tensor: Tensor) -> bool:
    """Whether a concrete tensor is part of the program, as against a weight that may be replaced."""
    return has_values(tensor) and _is_short(tensor)


def _is_short(tensor: Tensor) -> bool:
    return isinstance(size := tensor.size, int) and size <= (_MAX_FLOATS if tensor.dtype.is_float() else _MAX_INTEGERS)


def known_values(tensor: Tensor) -> Values | None:
    """The elements in row-major order, as constants or expressions of sizes; None if only a run can tell."""
    if tensor.storage is not None:
        return _constants(tensor.cpu().numpy(), tensor) if is_literal(tensor) else None
    pending = [tensor]
    while pending:
        op: Operator | None = pending[-1].op
        if pending[-1] in _known:
            pending.pop()
        elif op is None or op.task is None or op.effectful or not _is_small(op):
            _known[pending.pop()] = None
        elif missing := [x for x in op.inputs if x.storage is None and x not in _known]:
            pending += missing
        else:
            _known.update(zip(op.outputs, _evaluate(op, op.task), strict=True))
    return _known[tensor]


class ValuesNeeded(UnsupportedError):
    """The graph can be traced once the values of `inputs` are known. `compile` then builds it for each value."""

    inputs: tuple[Tensor, ...] = ()


def require_values(tensor: Tensor, what: str) -> Values:
    """`known_values`, for a setting that cannot be a symbol, such as an axis. `what` names it in the error."""
    if (values := () if tensor.size == 0 else known_values(tensor)) is not None:
        return values
    message = f"{what} must be known while compiling, but only a run can tell its values"
    operators = operators_behind([tensor])
    behind = dict.fromkeys([tensor, *(x for op in operators for x in op.inputs)])
    inputs = tuple(x for x in behind if x.op is None and x.storage is None and x.size != 0)
    if not inputs or not all(map(_is_short, inputs)) or any(op.effectful for op in operators):
        raise UnsupportedError(f"{message}; it must come from small constants, small inputs and the shapes of tensors")
    error = ValuesNeeded(message)
    error.inputs = inputs
    raise error


def assume_values(symbol: Tensor, values: Tensor) -> None:
    """Make `known_values` give these for a graph's input."""
    _known[symbol] = known_values(values)


def _is_small(op: Operator) -> bool:
    # An empty tensor has a fixed size even where its shape is symbolic.
    if not all(is_static(x.shape) and x.size <= _MAX_INTEGERS for x in op.inputs + op.outputs):
        return False
    return op.task is not None and isinstance(op.task.work, int) and op.task.work <= _MAX_WORK


def _constants(array: Array, like: Tensor) -> Values:
    return tuple(Const(value, like.dtype) for value in array.reshape(-1).tolist())


def _evaluate(op: Operator, task: Task) -> list[Values | None]:
    inputs = [values for x in op.inputs if (values := known_values(x)) is not None]
    if len(inputs) < len(op.inputs):
        return [None] * len(op.outputs)
    numbers = [[value.value for value in values if isinstance(value, Const)] for values in inputs]
    if task.symbols or sum(map(len, numbers)) < sum(map(len, inputs)):
        return _evaluate_symbolically(task, inputs)
    arrays = [np.array(flat, x.dtype.numpy).reshape(x.shape) for flat, x in zip(numbers, op.inputs, strict=True)]  # type: ignore[arg-type]
    try:
        return [_constants(array, y) for array, y in zip(evaluate_task(task, arrays), op.outputs, strict=True)]
    except HidetError:  # an index out of range, say: it is for the run to report, with the node's name
        return [None] * len(op.outputs)


def _points(extents: list[object]) -> list[tuple[int, ...]]:
    sizes = [extent.value if isinstance(extent, Const) else extent for extent in extents]
    return list(itertools.product(*(range(size) for size in sizes if isinstance(size, int))))


def _evaluate_symbolically(task: Task, inputs: list[Values]) -> list[Values | None]:
    known: dict[Readable, Values] = dict(zip(task.inputs, inputs, strict=True))

    def fold(node: Expr) -> Expr | None:
        match node:
            case Load(tensor, indices) if tensor in known:
                offset = ravel(indices, tensor.shape)
                if isinstance(offset, Const) and 0 <= offset.value < len(known[tensor]):
                    return known[tensor][int(offset.value)]
            case Reduce(kind, axes, body) if kind in COMBINERS:
                points = _points([axis.extent for axis in axes])
                terms = [rewrite(substitute(body, dict(zip(axes, point, strict=True))), fold) for point in points]
                return reduce(partial(combine, kind), terms, cast(identity(kind, node.dtype), node.dtype))
        return None

    for node, stage in task.stages.items():
        if isinstance(stage, GridCompute):
            values = tuple(simplify(rewrite(stage.at(point), fold)) for point in _points(list(stage.shape)))
            if all(map(is_arithmetic, values)) and height(*values) <= _MAX_HEIGHT:
                known[node] = values
    return [known.get(output) for output in task.outputs]
