"""Expressions as C. A value that is used twice gets a variable, and index divisions leave the loops that they can."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from hidet_core import DataType, UnsupportedError
from hidet_core.ir import (
    Call,
    Const,
    Expr,
    Load,
    Symbol,
    Var,
    always_evaluated,
    as_expr,
    int64,
    is_arithmetic,
    loads,
    provable,
    ravel,
    simplify,
    variables,
    walk,
)
from hidet_cpu.codegen import scalars
from hidet_cpu.codegen.scope import Body, Names
from hidet_cpu.codegen.vectors import Vectors
from hidet_lang.ir import ACROSS, Buffer, has_effect

# The run's `hidet_context`, as something that a function can use or capture.
CONTEXT = "cx"

_LONGEST = 100
_REPEATS_OPERANDS = ("min", "max", "abs")


class Expressions:
    def __init__(self, names: Names, vectors: Vectors, mutable: set[Var]) -> None:
        self.names, self.vectors, self.mutable = names, vectors, mutable
        self.body = Body()
        self._written: dict[Expr, str] = {}
        self._uses: Counter[Expr] = Counter()

    def type(self, dtype: DataType) -> str:
        return self.vectors.type(dtype) if dtype.lanes > 1 else scalars.value_type(dtype)

    def element_type(self, dtype: DataType) -> str:
        return f"{self.vectors.type(dtype)}_u" if dtype.lanes > 1 else scalars.memory_type(dtype)

    def name(self, thing: Any) -> str:
        if isinstance(thing, Var | Buffer):
            return self.names.of(thing, thing.name)
        return CONTEXT if thing is CONTEXT else self.names.of(thing, "size" if isinstance(thing, Symbol) else "tensor")

    def use(self, thing: Any) -> str:
        self.body.use(thing)
        return self.name(thing)

    def begin(self, roots: Iterable[Expr]) -> None:
        """Start a statement. Memory and variables may have changed since the last, so nothing is carried over."""
        self._written = {}
        self._uses = Counter(arg for node in walk(*roots) if isinstance(node, Call) for arg in node.args)

    def element(self, load: Load) -> str:
        return f"{self.use(load.tensor)}[{bare(self.text(ravel(load.indices, load.tensor.shape)))}]"

    def text(self, expr: Expr) -> str:
        match expr:
            case Const():
                return scalars.constant(expr)
            case Var() | Symbol():
                return self.use(expr)
            case Call(op) if op in scalars.DIVISIONS and self._is_invariant(expr):
                return self._hoisted(expr)
        if expr not in self._written:
            text = self._spell(expr)
            worth_naming = self._uses[expr] > 1 and not self._is_invariant(expr)
            nameable = expr.dtype.kind != "address" and not has_effect(expr)
            self._written[expr] = (
                self._named(expr.dtype, text) if nameable and (worth_naming or len(text) > _LONGEST) else text
            )
        return self._written[expr]

    def _is_invariant(self, expr: Expr) -> bool:
        return expr.dtype is int64 and is_arithmetic(expr) and self.mutable.isdisjoint(variables(expr))

    def _named(self, dtype: DataType, text: str) -> str:
        if text.replace(".", "").replace("_", "").isalnum():
            return text
        name = self.names.fresh("t")
        self.body.line(f"const {self.type(dtype)} {name} = {bare(text)};")
        return name

    def _hoisted(self, expr: Expr) -> str:
        """A compiler will not move a division out of a loop, in case it traps. Ours cannot."""
        body = self.body
        depth = max((body.use(node) for node in walk(expr) if isinstance(node, Var | Symbol)), default=0)
        home = body.scopes[depth]
        if expr not in home.known:
            inner, written = body.scopes[depth + 1 :], self._written
            body.scopes, self._written = body.scopes[: depth + 1], {}
            home.known[expr] = self._named(expr.dtype, self._spell(expr))
            body.scopes, self._written = body.scopes + inner, written
        return home.known[expr]

    def _spell(self, expr: Expr) -> str:
        dtype, vectors = expr.dtype, self.vectors
        match expr:
            case Load(Buffer(scope="local")) if dtype.lanes > 1:
                return self.element(expr)
            case Load() if dtype.lanes > 1:
                return f"HIDET_LOAD({self.type(dtype)}, &{self.element(expr)})"
            case Load():
                return scalars.from_memory(dtype, self.element(expr))
            case Call("address", (Load() as load,)):
                return f"(&{self.element(load)})"
            case Call("vload", (pointer, count)):
                return vectors.load(dtype, self.text(pointer), self._count(count, dtype))
            case Call("vstore", (pointer, value, count)):
                return vectors.store(value.dtype, self.text(pointer), self.text(value), self._count(count, value.dtype))
            case Call("prefetch", (pointer,)):
                return f"__builtin_prefetch({self.text(pointer)}, 0, 2)"
            case Call("fail", (status,)):
                return f"(({self.type(dtype)})hidet_fail({self.use(CONTEXT)}, {self.text(status)}))"
            case Call("data", (x,)):
                return self.text(x)
            case Call("fma", operands):
                return vectors.fma(dtype, *map(self.text, operands))
            case Call("splat", (x,)):
                return vectors.splat(dtype, self.text(x))
            case Call("ramp"):
                return vectors.ramp(dtype)
            case Call("lane", (vector, index)):
                return self._lane(dtype, self._named(vector.dtype, self.text(vector)), self.text(index))
            case Call("per_lane", (Var() as position, count, value)):
                return self._per_lane(dtype, position, count, value)
            case Call("cast", (x,)):
                return (vectors if dtype.lanes > 1 else scalars).conversion(x.dtype, dtype, self.text(x))
            case Call("cond" | "select", (test, a, b)) if test.dtype.lanes > 1:
                return vectors.select(dtype, *(self._named(x.dtype, self.text(x)) for x in (test, a, b)))
            case Call("select", (test, a, b)):
                return f"({self.text(test)} ? {self.text(a)} : {self.text(b)})"
            case Call("cond", (test, a, b)):
                return self._branches(test, a, b)
            case Call(op, (vector,)) if op.startswith(ACROSS):
                return self._across(op.removeprefix(ACROSS), vector)
            case Call():
                return self._primitive(expr)
        raise UnsupportedError(f"the CPU back end cannot generate {expr}")

    def _count(self, count: Expr, dtype: DataType) -> str | None:
        return None if simplify(count) is as_expr(dtype.lanes) else self.text(count)

    @staticmethod
    def _lane(dtype: DataType, vector: str, index: str) -> str:
        return f"({vector}[{index}] != 0)" if dtype.is_boolean() else f"{vector}[{index}]"

    def _primitive(self, expr: Call) -> str:
        op, operands = expr.op, expr.args
        operand = operands[0].dtype
        if op in ("min", "max") and _is_constant(operands[0]):
            operands = operands[::-1]  # only the second is tested for NaN, and a constant's test folds away
        args = [self.text(arg) for arg in operands]
        if op in _REPEATS_OPERANDS:
            args = [self._named(operand, arg) for arg in args]
        if operand.lanes == 1:
            if op in scalars.DIVISIONS and self._is_invariant(expr) and all(provable(arg >= 0) for arg in operands):
                return f"((int64_t)hidet_{op}_uint({', '.join(map(bare, args))}))"
            return scalars.operation(op, operand, expr.dtype, args)
        if self.vectors.can(op, operand):
            return self.vectors.operation(op, operand, args)
        args = [self._named(operand, arg) for arg in args]
        position = Var("lane")

        def one_lane() -> str:
            lanes = [self._lane(operand, arg, self.name(position)) for arg in args]
            return scalars.operation(op, operand.scalar, expr.dtype.scalar, lanes)

        return self._fill_lanes(expr.dtype, position, str(operand.lanes), one_lane)

    def _aside(self, write: Callable[[], str], *defined: object) -> tuple[list[str], str]:
        """The lines and the value of something that is evaluated in a block of its own."""
        outer, self._written = self._written, dict(self._written)
        with self.body.detached() as lines:
            self.body.scopes[-1].defined.update(defined)
            value = write()
        self._written = outer
        return lines, value

    def _branches(self, test: Expr, a: Expr, b: Expr) -> str:
        condition, shared = self.text(test), always_evaluated(a) & always_evaluated(b)
        for node in walk(a):  # or a chain of choices would double in size at each link
            if node in shared and self._uses[node] > 1 and not is_arithmetic(node) and isinstance(node, Call):
                self.text(node)
        (first_lines, first), (second_lines, second) = (
            self._aside(lambda: self.text(a)),
            self._aside(lambda: self.text(b)),
        )
        for lines, side in (first_lines, a), (second_lines, b):
            if side.dtype.lanes == 1 and loads(side):
                lines.insert(0, "HIDET_KEEP_BRANCH;")
        if not first_lines and not second_lines:
            return f"({condition} ? {first} : {second})"
        name = self.names.fresh("t")
        self.body.line(f"{self.type(a.dtype)} {name};")
        self.body.attach(f"if ({bare(condition)})", [*first_lines, f"{name} = {bare(first)};"])
        self.body.attach("else", [*second_lines, f"{name} = {bare(second)};"])
        return name

    def _per_lane(self, dtype: DataType, position: Var, count: Expr, value: Expr) -> str:
        # Whole vectors that the lanes pick from are computed once, before the loop.
        for operand in value.args if isinstance(value, Call) else ():
            if isinstance(operand, Call) and operand.op == "lane":
                vector = operand.args[0]
                self._written[vector] = self._named(vector.dtype, self.text(vector))
        return self._fill_lanes(dtype, position, self.text(count), lambda: self.text(value))

    def _fill_lanes(self, dtype: DataType, position: Var, count: str, write: Callable[[], str]) -> str:
        name, index = self.names.fresh("t"), self.name(position)
        lines, value = self._aside(write, position)
        self.body.line(f"{self.type(dtype)} {name} = {{0}};")
        assignment = f"{name}[{index}] = {f'-(int32_t){value}' if dtype.is_boolean() else bare(value)};"
        self.body.attach(f"for (int64_t {index} = 0; {index} < {count}; {index}++)", [*lines, assignment])
        return name

    def _across(self, op: str, vector: Expr) -> str:
        dtype = vector.dtype
        total, distance = self._named(dtype, self.text(vector)), dtype.lanes
        while distance := distance // 2:
            other = self._named(dtype, self.vectors.swapped(dtype, total, distance))
            total = self._named(dtype, self.vectors.operation(op, dtype, [total, other]))
        return self._lane(dtype, total, "0")


def _is_constant(expr: Expr) -> bool:
    return isinstance(expr.args[0] if isinstance(expr, Call) and expr.op == "splat" else expr, Const)


def bare(text: str) -> str:
    """`text` without the parentheses around the whole of it."""
    depth = 0
    for position, letter in enumerate(text):
        depth += (letter == "(") - (letter == ")")
        if depth == 0:
            return text[1:-1] if 0 < position == len(text) - 1 else text
    return text
