"""Turn the reductions of a definition into loops, so that a script may use any definition as an expression.

    y[i] = sum(x[i, k] for k in range(n))       ->      total = 0
                                                        for k in vector(n):
                                                            total = total + x[i, k]
                                                        y[i] = total

The innermost loop is marked for vectorising, unless a loop around the statement already is.
"""

from attrs import evolve

from hidet_core.ir import (
    Call,
    Expr,
    Reduce,
    Var,
    cast,
    children,
    combine,
    identity,
    logical_and,
    logical_or,
    primitives,
    walk,
    with_children,
)
from hidet_lang.statements import (
    Assign,
    Block,
    Declare,
    For,
    If,
    Statement,
    While,
    expressions,
    map_blocks,
    map_expressions,
)
from hidet_lang.verifier import InvalidKernel


def _reduces(*roots: Expr) -> bool:
    return any(isinstance(node, Reduce) for node in walk(*roots))


class _Expander:
    """Appends to `statements` what must run before an expression can be used."""

    def __init__(self, vectorized: bool) -> None:
        self.statements: list[Statement] = []
        self._vectorized = vectorized
        self._done: dict[Expr, Expr] = {}

    def value(self, expr: Expr) -> Expr:
        if expr not in self._done:
            self._done[expr] = self._expand(expr) if _reduces(expr) else expr
        return self._done[expr]

    def _variable(self, name: str, value: Expr) -> Var:
        self.statements.append(Declare(var := Var(name, value.dtype), value))
        return var

    def _expand(self, expr: Expr) -> Expr:
        match expr:
            case Reduce("argmax" | "argmin"):
                return self._position(expr)
            case Reduce(kind, axes, body, dtype):
                total = self._variable("total", cast(identity(kind, dtype), dtype))
                vector = not self._vectorized and not _reduces(body)
                inner = _Expander(self._vectorized or vector)
                update = Assign(total, combine(kind, total, inner.value(body)))
                block: Block = (For(axes[-1], "vector" if vector else "serial", (*inner.statements, update)),)
                for axis in reversed(axes[:-1]):
                    block = (For(axis, "serial", block),)
                self.statements += block
                return total
            case Call("cond", (test, *sides), dtype) if _reduces(*sides):
                condition, chosen = self.value(test), self._variable("chosen", cast(0, dtype))
                branches = []
                for side in sides:
                    inner = _Expander(self._vectorized)
                    assignment = Assign(chosen, inner.value(side))
                    branches.append((*inner.statements, assignment))
                self.statements.append(If(condition, *branches))
                return chosen
        return with_children(expr, tuple(map(self.value, children(expr))))

    def _position(self, expr: Reduce) -> Expr:
        (axis,), dtype = expr.axes, expr.body.dtype
        best = self._variable("best", cast(identity(expr.kind, dtype), dtype))
        position = self._variable("position", cast(0, expr.dtype))
        inner = _Expander(self._vectorized)
        value = inner._variable("value", inner.value(expr.body))
        first_nan = logical_and(primitives.isnan(value), best == best) if dtype.is_float() else False
        better = logical_or(value > best if expr.kind == "argmax" else value < best, first_nan)
        update = If(better, (Assign(best, value), Assign(position, axis)))
        self.statements.append(For(axis, "serial", (*inner.statements, update)))
        return position


def expand_reductions(block: Block, vectorized: bool = False) -> Block:
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, While) and _reduces(*expressions(statement)):
            raise InvalidKernel(statement, "the condition of a while loop cannot hold a reduction")
        expander = _Expander(vectorized)
        expanded = map_expressions(statement, expander.value)
        inside = vectorized or (isinstance(statement, For) and statement.kind == "vector")
        result += [evolve(before, where=statement.where) for before in expander.statements]
        result.append(map_blocks(expanded, lambda inner, inside=inside: expand_reductions(inner, inside)))  # type: ignore[misc]
    return tuple(result)
