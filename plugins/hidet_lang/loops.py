"""What a script's `for` can run over."""

from collections.abc import Iterator
from typing import Any

from attrs import frozen

from hidet_core import HidetValueError
from hidet_core.ir import Const, Dim, Expr, Var, as_expr, cast, ceil_div, int64, primitives, simplify, unravel, volume
from hidet_lang.builder import current
from hidet_lang.statements import LoopKind

_KINDS: dict[str, LoopKind] = {".": "serial", "u": "unroll", "p": "parallel", "v": "vector"}


@frozen(eq=False)
class Loops:
    """Nested loops, outermost first. Each iteration gives `indices`. Nothing runs unless `condition` holds.

    A lone name in the `for` gets the one index if `scalar`, and otherwise the tuple of them.
    """

    loops: tuple[tuple[Var, LoopKind], ...]
    indices: tuple[Expr, ...]
    condition: Expr | bool = True
    scalar: bool = False

    def __iter__(self) -> Iterator[Any]:
        raise HidetValueError("a grid or a task mapping can only be the subject of a for statement in a script")


def loop_var(extent: Dim) -> Var:
    """An index below `extent`, which is read now, so that the loop's body cannot change it."""
    return Var("i", int64, simplify(current().snapshot(cast(extent, int64))))


def grid(*extents: Any, attrs: str | None = None) -> Loops:
    """Every index of a shape, given as numbers or as one sequence. `attrs` has a letter for each loop.

    "." is serial; "u" unrolled; "p" parallel, and neighbouring ones are shared out together; "v" vectorised, where
    a sum, product, minimum or maximum into a variable may be reordered.
    """
    listed = len(extents) == 1 and isinstance(extents[0], list | tuple)
    shape = list(extents[0] if listed else extents)
    letters = "." * len(shape) if attrs is None else attrs
    if len(letters) != len(shape) or not set(letters) <= _KINDS.keys():
        raise HidetValueError(f"a grid of {len(shape)} loops needs as many letters out of '.upv', not {attrs!r}")
    loops: list[tuple[Var, LoopKind]] = []
    indices: list[Expr] = []
    while len(indices) < len(shape):
        rest = letters[len(indices) :]
        together = shape[len(indices) :][: max(1, len(rest) - len(rest.lstrip("p")))]
        together = [current().snapshot(cast(extent, int64)) for extent in together]
        loops.append((loop_var(volume(together)), _KINDS[rest[0]]))
        indices += unravel(loops[-1][0], together)
    return Loops(tuple(loops), tuple(indices), scalar=len(shape) == 1 and not listed)


def script_range(*bounds: Dim) -> Loops:
    """`range` in the head of a `for`. The step must be a constant."""
    start, stop, step = map(as_expr, (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3])
    if not isinstance(step, Const) or step.value == 0:
        raise HidetValueError(f"the step of a range must be a nonzero constant, not {step}")
    start = current().snapshot(start)
    span = stop - start if step.value > 0 else start - stop
    var = loop_var(primitives.max(ceil_div(span, abs(step.value)), 0) if len(bounds) > 1 else stop)
    return Loops(((var, "serial"),), (simplify(start + var * step),), scalar=True)
