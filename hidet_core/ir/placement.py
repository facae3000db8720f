"""Two kinds of definition that no expression of an element's indices can state: scatter and sort.

Each is the only output of its task, reads the task's inputs directly, and needs a schedule that names its kind.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, TypeAlias, get_args

from attrs import frozen

from hidet_core.errors import HidetIndexError, HidetTypeError, HidetValueError, suggest
from hidet_core.ir.bounds import bounded
from hidet_core.ir.compute import Computed, TensorInput, TensorNode, new_axes
from hidet_core.ir.dtypes import boolean, int64
from hidet_core.ir.expr import Const, Dim, Expr, ExprLike, Var, as_expr, cast, index_var
from hidet_core.ir.shapes import as_dim, as_shape, volume
from hidet_core.ir.simplifier import linear_in
from hidet_core.ir.traverse import is_arithmetic, variables

ScatterKind: TypeAlias = Literal["replace", "sum", "prod", "max", "min"]


@frozen(eq=False, repr=False)
class PrimitiveCompute(Computed):
    """`value` alone does not define it. It evaluates `parts` at each of `points`."""

    points: tuple[Var, ...]

    @property
    def parts(self) -> tuple[Expr, ...]:
        return (self.value,)

    @property
    def grid(self) -> tuple[Dim, ...]:
        """The extents of `points`."""
        return tuple(as_dim(point.extent) for point in self.points)

    @property
    def work(self) -> Dim:
        return volume(self.grid)


@frozen(eq=False, repr=False)
class ScatterCompute(PrimitiveCompute):
    """`base`; then, at each of `points` in row-major order `where` that holds, `update` is combined in at `target`.

    A target outside the tensor is a failure. The kernel finds the base's values in its output already, and may read
    that back; it is not given the base.
    """

    base: TensorNode
    target: tuple[Expr, ...]
    update: Expr
    where: Expr
    kind: ScatterKind

    @property
    def parts(self) -> tuple[Expr, ...]:
        """The expressions of one update: its indices, its value and its condition."""
        return *self.target, self.update, self.where

    def is_independent(self, point: Var) -> bool:
        """Whether updates that differ along this axis never meet, so that they may be made in any order."""
        lines = [linear_in(index, point) for index in self.target if is_arithmetic(index)]
        return point.extent is as_expr(1) or any(
            line is not None and not variables(line[0]) and isinstance(line[1], Const) and line[1].value != 0
            for line in lines
        )


@frozen(eq=False, repr=False)
class SortCompute(PrimitiveCompute):
    """Along `axis`, the positions of the first elements in sorted order. Equal ones keep their order.

    `value` is the key. It is an expression of `points`: an element's indices, and last a column, by which ties are
    broken in turn. NaN is larger than any number.
    """

    axis: int
    descending: bool


def scatter(
    name: str,
    base: TensorNode,
    shape: Iterable[Dim | str],
    target: Callable[..., Sequence[ExprLike]],
    update: Callable[..., ExprLike],
    kind: str = "replace",
    *,
    where: Callable[..., ExprLike] = lambda *point: True,
) -> ScatterCompute:
    """`base`, with `update(*point)` put at the indices `target(*point)` for each point of `shape`.

    Of several updates to one place the last wins, unless `kind` is "sum", "prod", "max" or "min".
    """
    kinds: dict[str, ScatterKind] = {each: each for each in get_args(ScatterKind)}
    if kind not in kinds:
        raise HidetValueError(f"unknown kind of scatter {kind!r}; {suggest(str(kind), kinds)}")
    if not isinstance(base, TensorInput):
        raise HidetTypeError(f"the base of the scatter {name!r} must come from tensor_input or input_like")
    points, axes = new_axes(as_shape(shape), "p"), new_axes(base.shape)
    place = [as_expr(index) for index in target(*points)]
    if len(place) != base.ndim or not all(index.dtype.is_integer() for index in place):
        raise HidetIndexError(f"a target in {base!r} needs {base.ndim} integers, not {place}")
    indices = tuple(bounded(name, cast(index, int64), points) for index in place)
    condition = cast(where(*points), boolean)
    value = cast(update(*points), base.dtype)
    value, condition = (bounded(name, part, points) for part in (value, condition))
    return ScatterCompute(
        name, base.dtype, base.shape, axes, base[axes], points, base, indices, value, condition, kinds[kind]
    )


def sort(
    name: str,
    shape: Iterable[Dim | str],
    key: Callable[..., ExprLike],
    axis: int,
    *,
    descending: bool = False,
    count: Dim | None = None,
    columns: Dim | None = None,
) -> SortCompute:
    """The int64 positions that sort `key(*indices)` along `axis`; only the first `count`, which must be that many.

    With `columns`, `key` takes a column after the indices, and whole rows are compared.
    """
    sizes = as_shape(shape)
    if not 0 <= axis < len(sizes):
        raise HidetValueError(f"a sort needs an axis below {len(sizes)}, not {axis}")
    points = (*new_axes(sizes, "p"), index_var("column", 1 if columns is None else columns))
    value = bounded(name, as_expr(key(*points[: -1 if columns is None else None])), points)
    result = as_shape([*sizes[:axis], sizes[axis] if count is None else count, *sizes[axis + 1 :]])
    return SortCompute(name, int64, result, new_axes(result), value, points, axis, descending)
