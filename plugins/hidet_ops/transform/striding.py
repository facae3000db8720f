"""Reading a tensor along straight lines: windows, diagonals, and slices whose length is known."""

from collections.abc import Sequence

from hidet_core import Guards, HidetValueError, Operator, Task, Tensor, compute, input_like
from hidet_core.ir import Dim, as_expr, as_shape, logical_or, primitives, volume
from hidet_ops._arguments import amounts_of, axis_of


class RestrideOp(Operator):
    def __init__(
        self, data: Tensor, shape: Sequence[Dim], origin: Sequence[Dim], moves: Sequence[Sequence[tuple[int, Dim]]]
    ) -> None:
        x, sizes, origin, guards = input_like(data, "data"), as_shape(shape), amounts_of(origin, "origin"), Guards()
        if len(origin) != x.ndim or len(moves) != x.ndim:
            raise HidetValueError(f"restride needs an origin and moves for each axis of {data.signature()}")
        moves = tuple(
            tuple((axis_of(axis, len(sizes)), amounts_of([step], "a step")[0]) for axis, step in m) for m in moves
        )
        empty = as_expr(volume(sizes)) <= 0
        for size, start, line in zip(x.shape, origin, moves, strict=True):
            reaches = [(sizes[axis] - 1) * step for axis, step in line]
            lowest = start + sum(primitives.min(reach, 0) for reach in reaches)
            highest = start + sum(primitives.max(reach, 0) for reach in reaches)
            inside = (as_expr(lowest) >= 0) & (as_expr(highest) < size)
            guards.require(logical_or(empty, inside), f"the view {list(sizes)} must lie within {data.signature()}")
        lines = list(zip(origin, moves, strict=True))
        y = compute("y", sizes, lambda *i: x[[start + sum(i[axis] * step for axis, step in m) for start, m in lines]])
        attributes = {"shape": sizes, "origin": origin, "moves": moves}
        super().__init__([data], attributes, Task("restride", [x], [y], guards=guards))


def restride(
    data: Tensor, shape: Sequence[Dim], origin: Sequence[Dim], moves: Sequence[Sequence[tuple[int, Dim]]]
) -> Tensor:
    """A tensor of `shape` whose first element is `data[origin]`.

    `moves[a]` lists the (axis of the result, step) pairs that advance along axis `a` of `data`. So the diagonal of a
    matrix is `restride(x, [n], [0, 0], [[(0, 1)], [(0, 1)]])`.
    """
    return RestrideOp(data, shape, origin, moves).outputs[0]
