"""Functions applied to arguments: how a launch function becomes the one function that a back end is given.

    def launch(a, n):                      def launch():
        scale(a, n)            ->              for i in range(n): ...
        shift(a, n // 2)                       for i in range(n // 2): ...

That is on the host. The call of another device's kernel stays an `Invoke`, which is for its back end to launch.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from attrs import evolve, fields, has

from hidet_core import HOST, HidetValueError, TensorNode
from hidet_core.ir import Call, Const, Expr, Load, Var, as_expr, as_shape, rewrite, simplify, walk
from hidet_lang.intrinsics import addressed
from hidet_lang.statements import (
    Allocate,
    Bind,
    Block,
    Buffer,
    Declare,
    For,
    Function,
    If,
    Invoke,
    Statement,
    Store,
    all_statements,
    expressions,
    transform,
)

T = TypeVar("T")


class _Copier:
    """Copies any part of a function, with new variables and buffers for those that it defines."""

    def __init__(self) -> None:
        self.new: dict[Any, Any] = {}

    def _renamed(self, node: Expr) -> Expr | None:
        if isinstance(node, Load) and node.tensor in self.new:
            return Load(self.new[node.tensor], node.indices)
        if not isinstance(node, Var):
            return None
        # An index that the hardware defines has no statement, and its extent may still come from a parameter.
        if node not in self.new and node.extent is not None and (extent := self.copy(node.extent)) is not node.extent:
            self.new[node] = evolve(node, extent=simplify(extent))
        return self.new.get(node)

    def buffer(self, old: Buffer) -> Buffer:
        self.new[old] = new = evolve(old, shape=as_shape(self.copy(old.shape)))
        return new

    def copy(self, part: T) -> T:
        match part:
            case Declare(var) | For(var):
                self.new[var] = Var(
                    var.name, var.dtype, None if var.extent is None else simplify(self.copy(var.extent))
                )
            case Allocate(buffer) | Bind(buffer):
                self.buffer(buffer)
        result: Any = part
        if isinstance(part, Expr):
            result = rewrite(part, self._renamed)
        elif isinstance(part, TensorNode):
            result = self.new.get(part, part)
        elif isinstance(part, tuple):
            result = tuple(map(self.copy, part))
        elif isinstance(part, dict):
            result = {key: self.copy(value) for key, value in part.items()}
        elif has(type(part)) and type(part).__module__.startswith(__package__) and not isinstance(part, Function):
            result = self.record(part)
        return result  # type: ignore[no-any-return]

    def record(self, old: Any) -> Any:
        return evolve(old, **{f.alias: self.copy(getattr(old, f.name)) for f in fields(type(old)) if f.init})


def apply(function: Function, args: Sequence[Expr]) -> Function:
    """The function with no parameters. Each argument is an address or a scalar, and must not change while it runs."""
    copier = _Copier()
    pairs = list(zip(function.params, args, strict=True))
    copier.new |= {param: arg for param, arg in pairs if isinstance(param, Var)}
    views = tuple(Bind(copier.buffer(param), arg) for param, arg in pairs if isinstance(param, Buffer))
    applied: Function = copier.record(evolve(function, params=()))
    return evolve(applied, body=views + applied.body)


def callees(function: Function) -> Iterator[Function]:
    """The function itself, and all that it calls, directly or not."""
    yield function
    for statement in all_statements(function.body):
        if isinstance(statement, Invoke):
            yield from callees(statement.function)


def backend_of(function: Function) -> str:
    """The back end that a function's kind names, or the kinds of those it calls. A public one is the host's."""
    names = {each.kind.rpartition("_")[0] for each in callees(function)} - {""}
    if len(names) > 1:
        raise HidetValueError(f"{function.name} calls functions of both {' and '.join(sorted(names))}")
    return names.pop() if names else HOST.kind


def inline_host_calls(function: Function) -> Function:
    """The function with the body of each public function and host kernel in the place of its call."""

    def rule(statement: Statement) -> Block | None:
        match statement:
            case Invoke(callee, args) if callee.kind in ("public", f"{HOST.kind}_kernel"):
                return inline_host_calls(apply(callee, args)).body
        return None

    return evolve(function, body=transform(function.body, rule))


def inline_calls(body: Block) -> Block:
    """Each call as a block of its own, `if True`, that holds the function's body. A device's back end asks for this."""

    def rule(statement: Statement) -> Block | None:
        if not isinstance(statement, Invoke):
            return None
        callee, args = statement.function, statement.args
        # A kernel's arguments cannot change while it runs; an internal function's might.
        moving = [arg for arg in args if callee.kind.endswith("_internal") and arg.dtype.kind != "address"]
        held = {arg: Var("argument", arg.dtype) for arg in moving if not isinstance(arg, Const)}
        applied = apply(callee, [held.get(arg, arg) for arg in args]) if args else callee
        block = (*(Declare(var, arg) for arg, var in held.items()), *inline_calls(applied.body))
        return (If(as_expr(True), block, where=statement.where),)

    return transform(body, rule)


_ONLY_READING = "vload", "prefetch", "cuda.tensor_map"


def written(function: Function) -> set[object]:
    """The tensors that the function may store to, through any view or call."""
    stored: set[object] = set()
    views: list[Bind] = []
    for statement in all_statements(function.body):
        match statement:
            case Bind():
                views.append(statement)
                continue
            case Invoke(callee, args):
                inner = written(callee)
                stored |= {
                    addressed(arg).tensor for param, arg in zip(callee.params, args, strict=True) if param in inner
                }
                stored |= inner
                continue
            case Store(place):
                stored.add(place.tensor)
        roots = expressions(statement)
        users = [node for node in walk(*roots) if isinstance(node, Call) and node.op not in _ONLY_READING]
        pointers = [x for x in (*roots, *(arg for node in users for arg in node.args)) if x.dtype.kind == "address"]
        stored |= {addressed(x).tensor for x in pointers if isinstance(x, Call) and x.op == "address"}
    for bind in reversed(views):
        if bind.buffer in stored:
            stored.add(addressed(bind.address).tensor)
    return stored
