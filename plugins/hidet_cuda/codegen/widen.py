"""Give vector loops their wide accesses. This runs after splicing, so fused operators get them too.

    for j in vector(4):                         move<16>(~wide[0], ~x[4 * t])
        y[4 * t + j] = exp(x[4 * t + j])   ->   for j in unroll(4):
                                                    out[j] = exp(wide[j])
                                                store_global<16>(~y[4 * t], ~out[0])

Each statement gets a loop of its own, and each variable becomes an array in registers. An access is as wide as can
be proved contiguous, aligned, and under conditions that are the same for all of its lanes; at worst, one element.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from attrs import evolve, frozen

from hidet_core.ir import (
    Call,
    Const,
    Expr,
    Load,
    Var,
    as_expr,
    boolean,
    cast,
    if_then_else,
    int32,
    int64,
    is_arithmetic,
    linear_in,
    logical_and,
    logical_not,
    provable,
    ravel,
    rewrite,
    select,
    simplify,
    substitute,
    variables,
    walk,
)
from hidet_lang.ir import (
    CUDA,
    Allocate,
    Assign,
    Bind,
    Block,
    Break,
    Buffer,
    Declare,
    Evaluate,
    For,
    If,
    Statement,
    Store,
    address,
    addressed,
    all_statements,
    blocks,
    expressions,
    map_blocks,
    map_expressions,
    reassigned,
    transform,
)

Tests: TypeAlias = tuple[Expr, ...]

_WIDEST = 16
_MOST_LANES = 32
_UNKNOWN = Var("unknown", boolean)


@frozen
class _Memory:
    """Where a tensor lies, and the bytes to which its start is aligned."""

    scope: str = "global"
    alignment: int = _WIDEST


@frozen
class _Access:
    """Some lanes' worth of elements from `first`, if `test` holds. Both depend on `group`, which counts such pieces."""

    group: Var
    first: Load
    test: Expr


def _instruction(name: str, *args: Expr) -> Statement:
    return Evaluate(Call(CUDA + name, args, boolean))


def _divides(divisor: int, offset: Expr) -> bool:
    """As an index, since `simplify` leaves alone any arithmetic with a gathered value in it."""
    return ravel([offset % divisor], [divisor]) is as_expr(0)


def _within(inner: Tests, outer: Tests) -> bool:
    return len(outer) <= len(inner) and all(map(operator.is_, inner, outer))


def _guards(root: Expr) -> dict[Load, Tests]:
    """The loads that are evaluated exactly when some tests hold, and those tests, outermost first."""
    ways: defaultdict[Expr, list[Tests]] = defaultdict(list, {root: [()]})
    found: dict[Load, Tests] = {}
    for node in reversed(list(walk(root))):  # parents come first
        tests = min(ways[node], key=len)
        if not all(_within(way, tests) for way in ways[node]):
            tests = (_UNKNOWN,)
        if isinstance(node, Load) and not _within(tests, (_UNKNOWN,)):
            found[node] = tests
        parts = node.indices if isinstance(node, Load) else node.args if isinstance(node, Call) else ()
        lazy = isinstance(node, Call) and node.op == "cond"
        for position, part in enumerate(parts):
            more = (parts[0] if position == 1 else logical_not(parts[0]),) if lazy and position else ()
            ways[part].append((*tests, *more))
    return found


def _same_for_all(test: Expr, lane: Var, width: int) -> Expr | None:
    """`test` with no mention of `lane`, if every lane below `width` agrees on it."""

    def settle(node: Expr) -> Expr | None:
        match node:
            case Call("lt" | "le" as op, (a, b)) if (
                a.dtype is int64 and is_arithmetic(node) and lane in variables(node)
            ):
                # A margin is negative exactly when its quotient is.
                if lane not in variables(simplify((b - a - int(op == "lt")) // width)):
                    return substitute(node, {lane: 0})
        return None

    settled = simplify(rewrite(simplify(test), settle))
    return None if lane in variables(settled) else settled


class _Loop:
    """Rewrites the body of one vector loop."""

    def __init__(self, loop: For, lanes: int, memories: dict[Any, _Memory]) -> None:
        self._lane, self._lanes, self._memories, self._mutable = loop.var, lanes, memories, reassigned(loop.body)
        self._temporaries: set[object] = set()

    def _memory(self, element: Load) -> _Memory:
        tensor = element.tensor
        local = isinstance(tensor, Buffer) and tensor.scope == "local"
        return _Memory("local") if local else self._memories.get(tensor, _Memory())

    def _access(self, element: Load, tests: Tests, group: Var, width: int) -> _Access | None:
        lane = Var("lane", int64, as_expr(width))
        here = {self._lane: group * width + lane}
        moved = simplify(substitute(element, here))
        assert isinstance(moved, Load)
        line = linear_in(ravel(moved.indices, moved.tensor.shape), lane)
        if width > 1 and (line is None or line[1] is not as_expr(1) or not _divides(width, line[0])):
            return None
        if width * element.dtype.nbytes > self._memory(element).alignment:
            return None
        combined = as_expr(True)
        for test in reversed(tests):
            if (settled := _same_for_all(substitute(test, here), lane, width)) is None:
                return None
            combined = settled & combined if is_arithmetic(combined) else if_then_else(settled, combined, False)
        first = simplify(substitute(moved, {lane: 0}))
        assert isinstance(first, Load)
        return _Access(group, first, combined)

    def _widest(self, sites: Sequence[tuple[Load, Tests]], least: int) -> tuple[int, list[_Access]]:
        """The most lanes, and at least `least`, that each of `sites` can take at once; or 0."""
        width = min(self._lanes & -self._lanes, _WIDEST // sites[0][0].dtype.nbytes)
        while width >= least:
            group = Var("group", int64, as_expr(self._lanes // width))
            found = [access for site in sites if (access := self._access(*site, group, width))]
            if len(found) == len(sites):
                return width, found
            width //= 2
        return 0, []

    def _through_registers(self, element: Load, tests: Tests, *, load: bool) -> tuple[Buffer, Statement] | None:
        """An array that stands for the lanes' elements, and the statement that loads or stores it."""
        if self._memory(element).scope == "local" or self._lane not in variables(element):
            return None
        width, found = self._widest([(element, tests)], 2)
        if not width:
            return None
        (access,), array = found, Buffer("wide", element.dtype, (self._lanes,), "local")
        self._temporaries.add(array)
        ends = address(array[access.group * width]), address(access.first)
        name = "store_global" if not load and self._memory(element).scope == "global" else "move"
        nbytes = width * element.dtype.nbytes
        move = _instruction(f"{name}<{nbytes}>", *(ends if load else ends[::-1]))
        if not provable(access.test):
            move = If(access.test, (move,), (_instruction(f"clear<{nbytes}>", ends[0]),) if load else ())
        return array, For(access.group, "unroll", (move,))

    def _copy_async(self, place: Load, value: Expr) -> Statement | None:
        tests: list[Expr] = []
        while isinstance(value, Call) and value.op == "cond" and value.args[2] is cast(0, value.dtype):
            tests.append(value.args[0])
            value = value.args[1]
        if not isinstance(value, Load) or not all(map(is_arithmetic, [*tests, *value.indices])):
            return None
        if (self._memory(place).scope, self._memory(value).scope) != ("shared", "global"):
            return None
        width, found = self._widest([(place, ()), (value, tuple(tests))], max(1, 4 // value.dtype.nbytes))
        if not width:
            return None
        (target, source), nbytes = found, width * value.dtype.nbytes
        given = cast(select(source.test, nbytes, 0), int32)
        copy = _instruction(f"cp_async<{nbytes}>", address(target.first), address(source.first), given)
        return For(target.group, "unroll", (copy,))

    def _each_lane(self, statement: Statement, tests: Tests) -> Statement:
        needs_tests = tests and not self._is_harmless(statement)
        return For(self._lane, "unroll", (If(logical_and(*tests), (statement,)) if needs_tests else statement,))

    def _is_harmless(self, statement: Statement) -> bool:
        """Whether it only computes a temporary from temporaries, so that idle lanes may as well run it too."""
        return isinstance(statement, Store) and all(
            node.tensor in self._temporaries if isinstance(node, Load) else getattr(node, "op", "") != "fail"
            for node in walk(statement.place, statement.value)
        )

    def _simple(self, statement: Store | Assign, outer: Tests) -> Iterator[Statement]:
        match statement:
            case Store(place, Call("cuda.later", (value,))) if not outer and (copy := self._copy_async(place, value)):
                yield copy
                return
        arrays: dict[Expr, Expr] = {}
        for element, tests in _guards(statement.value).items():
            if found := self._through_registers(element, outer + tests, load=True):
                arrays[element] = found[0][self._lane]
                yield from (Allocate(found[0]), found[1])
        statement = evolve(statement, value=rewrite(statement.value, arrays.get))
        if isinstance(statement, Store) and (found := self._through_registers(statement.place, outer, load=False)):
            kept = self._each_lane(evolve(statement, place=found[0][self._lane]), outer)
            yield from (Allocate(found[0]), kept, found[1])
        else:
            yield self._each_lane(statement, outer)

    def block(self, block: Block, tests: Tests = ()) -> Block:
        """`tests` are conditions on indices, under which each lane runs `block`."""
        return tuple(evolve(new, where=old.where) for old in block for new in self._statement(old, tests))

    def _statement(self, statement: Statement, tests: Tests) -> Iterator[Statement]:
        match statement:
            case Declare():
                yield statement
            case Store() | Assign():
                yield from self._simple(statement, tests)
            case For() if not tests:
                yield map_blocks(statement, self.block)
            case If(condition) if not tests and (test := _same_for_all(condition, self._lane, self._lanes)) is not None:
                yield map_blocks(evolve(statement, condition=test), self.block)
            case If(condition, body, ()) if self._is_fixed(condition) and not any(map(_declares_a_load, body)):
                yield from self.block(body, (*tests, condition))
            case _:
                yield self._each_lane(statement, tests)

    def rewrite(self, body: Block) -> Block | None:
        """None if the body cannot be split into a loop for each statement."""
        statements, elements = list(all_statements(body)), dict[Expr, Load]()
        arrays: list[Statement] = []
        for statement in statements:
            varies = any(node is self._lane or node in elements for node in walk(*expressions(statement)))
            if isinstance(statement, Allocate | Bind | Break) or (isinstance(statement, For) and varies):
                return None
            if isinstance(statement, Declare) and (varies or statement.var in self._mutable):
                array = Buffer(statement.var.name, statement.var.dtype, (self._lanes,), "local")
                elements[statement.var] = array[self._lane]
                arrays.append(Allocate(array))
                self._temporaries |= set() if statement.var in self._mutable else {array}
        for total in self._mutable - elements.keys():  # it keeps its order if one statement alone touches it
            touching = [s for s in statements if total in {*walk(*expressions(s)), getattr(s, "var", None)}]
            if len(touching) > 1:
                return None

        def in_arrays(statement: Statement) -> list[Statement]:
            statement = map_expressions(statement, lambda expr: rewrite(expr, elements.get))
            if isinstance(statement, Declare | Assign) and statement.var in elements:
                return [Store(elements[statement.var], statement.value, where=statement.where)]
            return [statement]

        return (*arrays, *self.block(transform(body, in_arrays)))

    def _is_fixed(self, test: Expr) -> bool:
        return is_arithmetic(test) and self._mutable.isdisjoint(variables(test))


def _declares_a_load(statement: Statement) -> bool:
    """Such a variable, the same for all lanes, could not be taken out from under its test."""
    return isinstance(statement, Declare) and not is_arithmetic(statement.value)


def _viewed(pointer: Expr, memories: dict[Any, _Memory]) -> _Memory:
    element = addressed(pointer)
    base = memories.get(element.tensor, _Memory())
    offset, alignment = ravel(element.indices, element.tensor.shape) * element.dtype.nbytes, base.alignment
    while not _divides(alignment, offset):
        alignment //= 2
    return _Memory(base.scope, alignment)


def widen(block: Block, memories: dict[Any, _Memory] | None = None) -> Block:
    memories = {} if memories is None else memories
    result: list[Statement] = []
    for statement in block:
        match statement:
            case Allocate(buffer):
                memories[buffer] = _Memory(buffer.scope)
            case Bind(buffer, pointer):
                memories[buffer] = _viewed(pointer, memories)
            case For(_, "vector"):
                lanes = int(statement.extent.value) if isinstance(statement.extent, Const) else 0
                if 0 < lanes <= _MOST_LANES and (body := _Loop(statement, lanes, memories).rewrite(statement.body)):
                    result.append(If(as_expr(True), body, where=statement.where))
                    continue
                statement = evolve(statement, kind="serial")
        result.append(map_blocks(statement, lambda inner: widen(inner, memories)) if blocks(statement) else statement)
    return tuple(result)
