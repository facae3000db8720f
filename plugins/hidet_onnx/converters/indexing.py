"""Operators that pick elements out of a tensor, or pad it."""

from collections.abc import Sequence
from functools import partial

import hidet_ops as ops
from hidet_core import HidetValueError, Tensor, UnsupportedError
from hidet_core.ir import Dim, as_dim, primitives, provable, volume
from hidet_onnx.converter import OnnxConverter
from hidet_onnx.converters.arguments import axes_of, choice, ranked
from hidet_onnx.node import OnnxNode


def _slice(operands: Sequence[int | str], node: OnnxNode) -> Tensor:
    x, starts, ends = node.input(0), node.sizes(operands[0]), node.sizes(operands[1])
    axes = axes_of(x, node.numbers(operands[2]) if node.has(operands[2]) else range(len(starts)))
    steps = node.numbers(4) if node.has(4) else [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise HidetValueError(f"starts {starts}, ends {ends}, axes {axes} and steps {steps} must be equally long")
    for i, (start, axis, step) in enumerate(zip(starts, axes, steps, strict=True)):
        # Going backwards from before the first element gives that element here, and nothing in Python.
        if step < 0 and not provable(start >= -1):
            starts[i] = as_dim(primitives.max(start, -x.shape[axis]))
    return ops.strided_slice(x, starts, ends, axes, steps)


def _gather_nd(node: OnnxNode) -> Tensor:
    """Merge the batch axes and the indexed ones into one, and take rows of that."""
    data, indices, batch = node.input(0), ranked(node.input(1), 1), node.attribute("batch_dims", 0)
    *points, depth = indices.shape
    if not isinstance(depth, int):
        raise UnsupportedError(f"the last size of the indices {indices.signature()} must be fixed while compiling")
    if not (0 <= batch < indices.ndim and 1 <= depth <= data.ndim - batch):
        raise HidetValueError(f"{indices.signature()} cannot index {data.signature()} with batch_dims={batch}")
    for a, b in zip(data.shape[:batch], points, strict=False):
        node.guards.unify(a, b, "the data and the indices must have the same batch sizes")

    def count(size: Dim) -> Tensor:
        return ops.arange(size, dtype="int64", device=node.device)

    row = count(volume(data.shape[:batch])).reshape([*data.shape[:batch], *[1] * (len(points) - batch)])
    for component, size in enumerate(data.shape[batch : batch + depth]):
        # Looking an index up wraps it and checks it against its own axis, where a bad one would hide in the sum.
        row = row * ops.from_values([size], [], "int64", node.device) + ops.take(count(size), indices[..., component])
    return ops.take(data.reshape([volume(data.shape[: batch + depth]), *data.shape[batch + depth :]]), row)


def _pad(pads_operand: int | str, value_operand: int | str, node: OnnxNode) -> Tensor:
    x, given = node.input(0), node.sizes(pads_operand)
    axes = axes_of(x, node.numbers(3)) if node.has(3) else list(range(x.ndim))
    if len(given) != 2 * len(axes):
        raise HidetValueError(f"{len(axes)} axes need {2 * len(axes)} pads, not {given}")
    pads: list[Dim] = [0] * (2 * x.ndim)
    for position, axis in enumerate(axes):
        pads[axis], pads[x.ndim + axis] = given[position], given[len(axes) + position]
    mode = choice(node, "mode", ["constant", "reflect", "edge", "wrap"])
    if mode != "constant" or not node.has(value_operand):
        node.ignore(value_operand)
        return ops.pad(x, pads, mode, 0)
    if isinstance(value_operand, str) or node.is_fixed(value_operand):
        return ops.pad(x, pads, mode, node.number(value_operand))
    inside = ops.pad(ops.full(x.shape, True, "bool", x.device), pads, mode, False)
    return ops.where(inside, ops.pad(x, pads, mode, 0), node.input(value_operand).reshape([]))


def _trilu(node: OnnxNode) -> Tensor:
    x, upper = ranked(node.input(0), 2), node.attribute("upper")
    if not node.has(1) or node.is_fixed(1):
        return (ops.triu if upper else ops.tril)(x, node.number(1) if node.has(1) else 0)
    rows, columns = (ops.arange(size, dtype="int64", device=x.device) for size in x.shape[-2:])
    diagonals, k = columns - rows.unsqueeze(1), node.input(1).reshape([])
    return ops.where(diagonals >= k if upper else diagonals <= k, x, ops.full([], 0, x.dtype, x.device))


CONVERTERS = [
    OnnxConverter("Gather", lambda node: ops.take(node.input(0), node.input(1), node.attribute("axis"))),
    OnnxConverter(
        "GatherElements",
        lambda node: ops.gather_elements(node.input(0), node.input(1), node.attribute("axis")),
        since=11,
    ),
    OnnxConverter("GatherND", _gather_nd, since=11),
    OnnxConverter("Pad", partial(_pad, "pads", "value"), since=2),
    OnnxConverter("Pad", partial(_pad, 1, 2), since=11),
    OnnxConverter("Slice", partial(_slice, ["starts", "ends", "axes"])),
    OnnxConverter("Slice", partial(_slice, [1, 2, 3]), since=10),
    OnnxConverter("Trilu", _trilu, since=14),
]
