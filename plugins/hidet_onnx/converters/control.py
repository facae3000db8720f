"""If, Loop and Scan. What is known while importing is settled then; sequences and optionals must be."""

from collections.abc import Iterator, Sequence
from functools import partial

import hidet_ops as ops
from hidet_core import HidetTypeError, HidetValueError, Tensor, UnsupportedError, require_values
from hidet_core.ir import Const, Dim
from hidet_onnx.converter import OnnxConverter
from hidet_onnx.graph import Value
from hidet_onnx.limits import check_limit
from hidet_onnx.node import OnnxNode
from hidet_onnx.subgraph import Subgraph
from hidet_ops.axes import axis_of

MAX_UNROLLED = 1024


class _Unlike(UnsupportedError):
    """The branches give values that no one type covers."""


def _flat(values: Sequence[Value]) -> list[Tensor]:
    return [x for value in values if value is not None for x in (value if isinstance(value, list) else [value])]


def _like(values: Sequence[Value], tensors: Iterator[Tensor]) -> list[Value]:
    """The inverse of `_flat`."""
    return [[next(tensors) for _ in x] if isinstance(x, list) else None if x is None else next(tensors) for x in values]


def _form(value: Value) -> str:
    if isinstance(value, list):
        return f"a sequence of the ranks {[x.ndim for x in value]}"
    return "an empty optional" if value is None else f"a tensor of rank {value.ndim}"


def _traced(body: Subgraph, *inputs: Value) -> list[Value]:
    """The outputs of a body that may never run. What it assumes of sizes is checked only when it does."""
    conversion = body.trace(inputs)
    tensors = _flat(conversion.outputs)
    return _like(conversion.outputs, iter([ops.assume(x, conversion.guards) for x in tensors[:1]] + tensors[1:]))


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    if not all(isinstance(value, Tensor) for value in values):
        raise UnsupportedError("its body must give tensors here, and not sequences or empty optionals")
    return _flat(values)


def _fixed(x: Tensor, what: str) -> int:
    values = require_values(x, what)
    if len(values) != 1 or not isinstance(values[0], Const):
        raise UnsupportedError(
            f"{what} must be one value that is fixed while compiling, not {list(values)}; pin sizes with `shapes`"
        )
    return int(values[0].value)


def _if(node: OnnxNode) -> list[Value]:
    condition, bodies = node.input(0), [node.subgraph("then_branch"), node.subgraph("else_branch")]
    if node.is_fixed(0):
        return bodies[not node.number(0)]()
    seen: list[list[Value]] = []

    def branch(body: Subgraph) -> list[Tensor]:
        seen.append(_traced(body))
        for first, second in zip(map(_form, seen[0]), map(_form, seen[-1]), strict=False):
            if first != second:
                raise _Unlike(f"one branch gives {first} and the other {second}")
        return _flat(seen[-1])

    try:
        results = ops.cond(condition, *(partial(branch, body) for body in bodies))
    except _Unlike as error:
        return bodies[not _fixed(condition, f"{error}, so the condition")]()
    return _like(seen[0], iter(results))


def _stacked(rows: Sequence[Tensor]) -> Tensor:
    return ops.concat([row.unsqueeze(0) for row in rows], 0)


def _unrolled(node: OnnxNode, body: Subgraph, state: list[Value]) -> list[Value]:
    """A sequence is a Python list, so a loop that carries one is written out."""
    what = "it carries a sequence or an optional, so its"
    count = _fixed(node.input(0), f"{what} trip count") if node.has(0) else MAX_UNROLLED + 1
    going, carried = _fixed(node.input(1), f"{what} condition") if node.has(1) else True, len(state)
    rows: list[list[Tensor]] = []
    while going and len(rows) < count:
        check_limit(len(rows) + 1, MAX_UNROLLED, f"{what} body is written out, and the number of trips")
        index, true = ops.full([], len(rows), "int64", node.device), ops.full([], True, "bool", node.device)
        condition, *results = body(index, true, *state)
        state = results[:carried]
        rows.append(_tensors(results[carried:]))
        going = not _heeds_condition(node) or _fixed(_tensors([condition])[0], f"{what} condition")
    if not rows and len(body.output_types) > 1 + carried:
        raise UnsupportedError(f"{what} body is written out; but it makes no trip, and its rows have no shape")
    return [*state, *map(_stacked, zip(*rows, strict=True))]


def _heeds_condition(node: OnnxNode) -> bool:
    """The standard has a loop with a count and no condition ignore its body's."""
    return node.has(1) or not node.has(0)


def _loop(node: OnnxNode) -> list[Value]:
    body, state = node.subgraph("body"), [node.value(position) for position in range(2, node.num_inputs)]
    if any(each.containers for each in body.output_types) or not all(isinstance(x, Tensor) for x in state):
        return _unrolled(node, body, state)

    def step(index: Dim, *carried: Tensor) -> list[Tensor]:
        counter, true = ops.full([], index, "int64", node.device), ops.full([], True, "bool", node.device)
        return _tensors(_traced(body, counter, true, *carried))[not _heeds_condition(node) :]

    condition = node.input(1) if node.has(1) else True if _heeds_condition(node) else None
    return list(ops.loop(step, _flat(state), node.input(0) if node.has(0) else None, condition))


def _each(node: OnnxNode, name: str, count: int) -> list[int]:
    values: list[int] = node.attribute(name, [0] * count)
    if len(values) != count:
        raise HidetValueError(f"{name} must hold {count} numbers, not {values}")
    return values


def _operands(node: OnnxNode, first: int) -> tuple[list[Tensor], list[Tensor]]:
    """The initial state, and the tensors to scan."""
    inputs, scanned = [node.input(i) for i in range(first, node.num_inputs)], node.attribute("num_scan_inputs")
    if not 0 < scanned <= len(inputs):
        raise HidetValueError(f"num_scan_inputs is {scanned}, and there are {len(inputs)} inputs")
    return inputs[:-scanned], inputs[-scanned:]


def _common_length(node: OnnxNode, tensors: Sequence[Tensor], axes: Sequence[int]) -> Dim:
    length = tensors[0].shape[axes[0]]
    for x, axis in zip(tensors, axes, strict=True):
        length = node.guards.unify(length, x.shape[axis], "the scanned inputs must be equally long")
    return length


def _scanned(
    body: Subgraph, state: Sequence[Tensor], lines: Sequence[Tensor], backwards: Sequence[int], length: Dim
) -> list[Tensor]:
    def step(index: Dim, *carried: Tensor) -> list[Tensor]:
        elements = [x[length - 1 - index if back else index] for x, back in zip(lines, backwards, strict=True)]
        return _tensors(_traced(body, *carried, *elements))

    return ops.loop(step, state, length)


def _scan(node: OnnxNode) -> list[Tensor]:
    state, inputs = _operands(node, 0)
    axes = list(map(axis_of, _each(node, "scan_input_axes", len(inputs)), [x.ndim for x in inputs]))
    lines = [
        ops.transpose(x, [axis, *(i for i in range(x.ndim) if i != axis)]) for x, axis in zip(inputs, axes, strict=True)
    ]
    backwards = _each(node, "scan_input_directions", len(inputs))
    results = _scanned(node.subgraph("body"), state, lines, backwards, _common_length(node, inputs, axes))

    outputs, stacks = results[: len(state)], results[len(state) :]
    settings = (_each(node, f"scan_output_{name}", len(stacks)) for name in ("axes", "directions"))
    for stack, axis, back in zip(stacks, *settings, strict=True):
        order = list(range(1, stack.ndim))
        order.insert(axis_of(axis, stack.ndim), 0)
        outputs.append(ops.transpose(stack[::-1] if back else stack, order))
    return outputs


def _batched_scan(node: OnnxNode) -> list[Tensor]:
    (state, inputs), body = _operands(node, 1), node.subgraph("body")
    if any(x.ndim < 1 for x in state) or any(x.ndim < 2 for x in inputs):
        raise HidetTypeError("each input needs a batch axis, and each scanned one a second")
    backwards, length = _each(node, "directions", len(inputs)), _common_length(node, inputs, [1] * len(inputs))
    batch = _common_length(node, state + inputs, [0] * len(state + inputs))
    return ops.loop(
        lambda i: _scanned(body, [x[i] for x in state], [x[i] for x in inputs], backwards, length), [], batch
    )


CONVERTERS = [
    OnnxConverter("If", _if),
    OnnxConverter("Loop", _loop),
    OnnxConverter("Scan", _batched_scan, since=8),
    OnnxConverter("Scan", _scan, since=9),
]
