"""Kernels as Python-like text."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from hidet_core.ir import Expr, Var, as_expr, show
from hidet_lang.statements import (
    UNBOUNDED,
    Allocate,
    Assign,
    Bind,
    Block,
    Declare,
    Evaluate,
    For,
    Function,
    If,
    Invoke,
    Print,
    Store,
    While,
)


def function_text(function: Function) -> str:
    """Things that share a name get a suffix, in order of appearance."""
    names: dict[object, str] = {}
    taken: Counter[str] = Counter()

    def name(thing: Any) -> str:
        if thing not in names:
            names[thing] = f"{thing.name}_{taken[thing.name]}" if taken[thing.name] else thing.name
            taken[thing.name] += 1
        return names[thing]

    def text(expr: Expr) -> str:
        return show(expr, name)

    def typed(thing: Any) -> str:
        if isinstance(thing, Var):
            return f"{name(thing)}: {thing.dtype}"
        if UNBOUNDED in set(thing.shape):
            return f"{name(thing)}: ~{thing.dtype}"
        sizes = ", ".join(text(as_expr(size)) for size in thing.shape)
        return f"{name(thing)}: {thing.dtype}[{sizes}]"

    def nested(head: str, block: Block) -> Iterator[str]:
        yield f"{head}:"
        yield from (f"    {line}" for line in list(lines(block)) or ["pass"])

    def lines(block: Block) -> Iterator[str]:
        for statement in block:
            match statement:
                case Declare(var, value):
                    yield f"{typed(var)} = {text(value)}"
                case Assign(place, value) | Store(place, value):
                    yield f"{text(place)} = {text(value)}"
                case Allocate(buffer):
                    yield f"{typed(buffer)} in {buffer.scope}"
                case Bind(buffer, pointer):
                    yield f"{typed(buffer)} at {text(pointer)}"
                case Evaluate(value):
                    yield text(value)
                case Invoke(callee, args):
                    yield f"{callee.name}({', '.join(map(text, args))})"
                case Print(form, args):
                    yield f"printf({', '.join([repr(form), *map(text, args)])})"
                case For(var, kind, body):
                    over = "range" if kind == "serial" else kind
                    yield from nested(f"for {name(var)} in {over}({text(statement.extent)})", body)
                case While(condition, body):
                    yield from nested(f"while {text(condition)}", body)
                case If(condition, body, otherwise):
                    yield from nested(f"if {text(condition)}", body)
                    yield from nested("else", otherwise) if otherwise else ()
                case _:
                    yield "break"

    return "\n".join(nested(f"def {function.name}({', '.join(map(typed, function.params))})", function.body))
