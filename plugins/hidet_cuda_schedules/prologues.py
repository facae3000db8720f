"""Look up the graph from a GEMM's operand: which way its memory runs, and whether a prologue would be free.

A tiled kernel reads each element once for every tile, and any arithmetic turns its asynchronous copy into a load and
a store. So it takes a prologue only where that just moves data along the same axis, or widens smaller elements.
"""

from collections.abc import Sequence

from hidet_core import Tensor
from hidet_core.ir import Expr, GridCompute, Load, Var, as_expr, linear_in, loads, ravel

_FARTHEST = 8


def _injective(x: Tensor) -> GridCompute | None:
    return None if x.op is None or x.is_const or x.op.task is None or x.op.effectful else x.op.task.formula


def _source(x: Tensor, indices: Sequence[Expr]) -> tuple[Tensor, Sequence[Expr]] | None:
    """The element from which an injective op chiefly makes this one: of its first input that is not broadcast."""
    if (injective := _injective(x)) is None:
        return None
    tensors = dict(zip(x.op.task.inputs, x.op.inputs, strict=True))
    reads = loads(injective.at(indices))
    whole = [load for load in reads if len(reads) == 1 or load.tensor.shape == x.shape]
    return (tensors[whole[0].tensor], whole[0].indices) if whole else None


def runs_along(x: Tensor, axis: int) -> bool:
    """Whether the memory that `x` is made from is contiguous along this axis of `x`."""
    axes = [Var("i", extent=as_expr(size)) for size in x.shape]
    indices: Sequence[Expr] = axes
    for _ in range(_FARTHEST):
        if (found := _source(x, indices)) is None:
            break
        x, indices = found
    line = linear_in(ravel(indices, x.shape), axes[axis])
    return line is not None and line[1] is as_expr(1)


def _follows_an_anchor(x: Tensor, reach: int = _FARTHEST) -> bool:
    """Whether `x` is likely to be computed in some kernel's epilogue."""
    if _injective(x) is None:
        return x.op is not None and not x.is_const
    return reach > 0 and any(y.size == x.size and _follows_an_anchor(y, reach - 1) for y in x.op.inputs)


def is_free(x: Tensor) -> bool:
    """Whether a tiled kernel, reading along the last axis, loses nothing by taking a prologue on `x`."""
    if not runs_along(x, -1):
        return False
    moved = False
    while (injective := _injective(x)) is not None and isinstance(injective.value, Load) and len(x.op.inputs) == 1:
        x, moved = x.op.inputs[0], True
    if injective is None or _follows_an_anchor(x):
        return moved
    return any(y.size == x.size and y.dtype.nbytes < x.dtype.nbytes for y in x.op.inputs)
