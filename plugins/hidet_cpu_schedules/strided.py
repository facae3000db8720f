"""See through transposes, slices, reshapes and widening casts, so that a kernel can read its operand in place."""

from collections.abc import Sequence

from attrs import frozen

from hidet_core import Tensor
from hidet_core.ir import (
    Call,
    Dim,
    Expr,
    Load,
    Shape,
    Var,
    as_dim,
    as_expr,
    float32,
    linear_in,
    loads,
    ravel,
    variables,
    volume,
)
from hidet_cpu_schedules.packing import WIDENED_IN_REGISTERS


@frozen
class Strided:
    """A tensor of `shape` inside a flat one. Its matrices are row-major or column-major: one of their strides is 1."""

    shape: Shape
    offset: Dim
    strides: Shape

    def position(self, indices: Sequence[Dim]) -> Dim:
        """The position of the element at `indices`. Missing trailing indices are 0."""
        return as_dim(sum((i * stride for i, stride in zip(indices, self.strides, strict=False)), as_expr(self.offset)))


def moved_from(x: Tensor, indices: Sequence[Dim] | None = None) -> Sequence[Expr] | None:
    """If `x` only moves or widens the elements of its operator's input, where it reads the one at `indices`."""
    if x.op is None or len(x.op.inputs) != 1 or x.op.effectful or not x.op.task or not (formula := x.op.task.formula):
        return None
    match formula.at(formula.axes if indices is None else indices):
        case Load(_, source) if not loads(*source):
            return source
        case Call("cast", (Load(_, source) as narrow,)) if x.dtype is float32 and narrow.dtype in WIDENED_IN_REGISTERS:
            return source
    return None


def _strided(shape: Shape, axes: Sequence[Var], position: Expr) -> Strided | None:
    strides: list[Dim] = []
    for axis, size in zip(axes, shape, strict=True):
        if (linear := linear_in(position, axis)) is None or variables(linear[1]):
            return None
        position = linear[0]
        strides.append(1 if size == 1 else as_dim(linear[1]))
    return Strided(shape, as_dim(position), tuple(strides)) if 1 in strides[-2:] else None


def as_strided(x: Tensor) -> tuple[Tensor, Strided]:
    """The earliest tensor in which the matrices `x` lie at fixed strides, flattened; and those strides."""
    shape, axes = x.shape, [Var("i", extent=as_expr(size)) for size in x.shape]
    chain: list[tuple[Tensor, Sequence[Expr]]] = [(x, axes)]
    while (indices := moved_from(*chain[-1])) is not None:
        chain.append((chain[-1][0].op.inputs[0], indices))
    source, view = next((y, view) for y, at in chain[::-1] if (view := _strided(shape, axes, ravel(at, y.shape))))
    return source.reshape([volume(source.shape)]), view


def is_copy(x: Tensor) -> bool:
    """Whether a kernel would have to copy `x` out of another tensor."""
    while (moved := moved_from(x) is not None) and x.op.task.is_view:
        x = x.op.inputs[0]
    return moved
