"""What a definition assumes about sizes. Whatever cannot be decided at once is checked on entry to every run."""

from collections.abc import Iterator, Sequence

from attrs import field, frozen

from hidet_core.errors import HidetValueError
from hidet_core.ir.expr import Const, Dim, Expr, ExprLike, Shape, as_expr, call
from hidet_core.ir.simplifier import simplify
from hidet_core.ir.traverse import height


@frozen
class Guard:
    """A condition on symbols. `reason` states the rule behind it, and `sources` the model's nodes that need it."""

    condition: Expr = field(eq=id)
    reason: str = field(eq=False)
    sources: tuple[str, ...] = field(default=(), eq=False)


class Guards:
    """Collects the guards of one definition, to be given to its `Task`."""

    def __init__(self) -> None:
        self._guards: list[Guard] = []

    def __iter__(self) -> Iterator[Guard]:
        return iter(self._guards)

    def require(self, condition: ExprLike, reason: str) -> None:
        """Raise `reason` now if `condition` is false, or at run time if it turns out to be."""
        verdict = simplify(condition)
        if not isinstance(verdict, Const):
            self._guards.append(Guard(verdict, reason))
        elif not verdict.value:
            raise HidetValueError(reason)

    def unify(self, a: Dim, b: Dim, reason: str) -> Dim:
        """Require two sizes to be equal, and return the simpler spelling."""
        if a == b:
            return a
        self.require(call("eq", a, b), reason)
        return min(a, b, key=lambda size: 0 if isinstance(size, int) else height(as_expr(size)))

    def broadcast(self, *shapes: Sequence[Dim]) -> Shape:
        """The shape to which all broadcast. Only a constant 1 stretches; symbolic sizes must be equal."""
        result: list[Dim] = [1] * max(map(len, shapes), default=0)
        for shape in shapes:
            for axis, size in enumerate(shape, len(result) - len(shape)):
                if result[axis] == 1:
                    result[axis] = size
                elif size not in (1, result[axis]):
                    listed = " and ".join(str(list(shape)) for shape in shapes)
                    result[axis] = self.unify(result[axis], size, f"the shapes {listed} must broadcast together")
        return tuple(result)
