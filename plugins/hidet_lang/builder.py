"""Collects the statements of the function that is being translated."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from attrs import evolve

from hidet_core import HidetValueError, PassContext
from hidet_core.ir import Call, Const, Expr, Load, Var, is_arithmetic, variables
from hidet_lang.intrinsics import address
from hidet_lang.statements import Declare, Function, Statement


class Builder:
    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.mutable: set[Var] = set()
        self.kind = "public"
        self.where = ""
        self.launch: dict[str, Any] = {}  # the settings of `attrs.cuda`, and the coordinates in use

    def emit(self, statement: Statement) -> None:
        self.statements.append(statement if statement.where else evolve(statement, where=self.where))

    @contextmanager
    def block(self) -> Iterator[list[Statement]]:
        """Inside, statements go to the list that this gives."""
        outer, self.statements = self.statements, []
        try:
            yield self.statements
        finally:
            self.statements = outer

    def declare(self, name: str, value: Expr, *, mutable: bool = False) -> Var:
        var = Var(name, value.dtype)
        self.emit(Declare(var, value))
        if mutable:
            self.mutable.add(var)
        return var

    def snapshot(self, value: Expr, name: str = "value") -> Expr:
        """An expression that will always mean what `value` means now.

        Index arithmetic that cannot change is its own snapshot, so the simplifier sees through names given to it.
        """
        match value:
            case Call("address", (Load(tensor, indices),)):
                return address(Load(tensor, tuple(map(self.snapshot, indices))))
        unchanging = is_arithmetic(value) and self.mutable.isdisjoint(variables(value))
        if unchanging and (isinstance(value, Const | Var) or not value.dtype.is_float()):
            return value
        return self.declare(name, value)


_current: ContextVar[Builder | None] = ContextVar("hidet_lang_builder", default=None)
_module: ContextVar[tuple[list[Function], object] | None] = ContextVar("hidet_lang_module", default=None)


def current() -> Builder:
    if (builder := _current.get()) is None:
        raise HidetValueError("this belongs inside a @script function")
    return builder


@contextmanager
def building() -> Iterator[Builder]:
    token = _current.set(builder := Builder())
    try:
        yield builder
    finally:
        _current.reset(token)


@contextmanager
def collecting(functions: list[Function]) -> Iterator[None]:
    token = _module.set((functions, PassContext.current().configs.get("target")))
    try:
        yield
    finally:
        _module.reset(token)


def collected() -> list[Function] | None:
    """The functions of the script module that is open. The scripts of a build that starts inside it are not its own."""
    module = _module.get()
    return module[0] if module and module[1] is PassContext.current().configs.get("target") else None
