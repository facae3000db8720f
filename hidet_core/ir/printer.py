"""Expressions as Python-like text."""

from collections.abc import Callable
from typing import Any

from hidet_core.ir.dtypes import boolean, float32, int64
from hidet_core.ir.expr import Call, Const, Expr, Load, Reduce, Symbol, Var

_ATOM = 12
_INFIX = {
    "or": ("or", 2),
    "and": ("and", 3),
    **{op: (sign, 5) for op, sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}.items()},
    "bitor": ("|", 6),
    "bitxor": ("^", 7),
    "bitand": ("&", 8),
    **{op: (sign, 9) for op, sign in {"shl": "<<", "shr": ">>"}.items()},
    **{op: (sign, 10) for op, sign in {"add": "+", "sub": "-"}.items()},
    **{op: (sign, 11) for op, sign in {"mul": "*", "div": "/", "floordiv": "//", "mod": "%"}.items()},
}


def show(expr: Expr, name: Callable[[Any], str] = lambda thing: str(thing.name)) -> str:
    """`name` spells the variables and tensors."""

    def text(node: Expr, context: int = 0) -> str:
        spelling, precedence = spell(node)
        return f"({spelling})" if precedence < context else spelling

    def listed(nodes: tuple[Expr, ...]) -> str:
        return ", ".join(map(text, nodes))

    def spell(node: Expr) -> tuple[str, int]:
        match node:
            case Const(value, dtype):
                plain = dtype in (boolean, int64, float32)
                number = f"{value:.9g}" if dtype is float32 and not float(value).is_integer() else repr(value)
                return number if plain else f"{dtype.short_name}({number})", _ATOM
            case Symbol(symbol):
                return symbol, _ATOM
            case Var():
                return name(node), _ATOM
            case Load(tensor, indices):
                return f"{name(tensor)}[{listed(indices)}]", _ATOM
            case Reduce(kind, axes, body):
                loops = " ".join(f"for {name(axis)} in range({axis.extent})" for axis in axes)
                return f"{kind}({text(body)} {loops})", _ATOM
            case Call("cond", (test, a, b)):
                return f"{text(a, 2)} if {text(test, 2)} else {text(b, 1)}", 1
            case Call("cast", (value,), dtype):
                return f"{dtype}({text(value)})", _ATOM
            case Call(op, (a, b)) if op in _INFIX:
                sign, precedence = _INFIX[op]
                return f"{text(a, precedence + (precedence == 5))} {sign} {text(b, precedence + 1)}", precedence
        assert isinstance(node, Call)
        return f"{node.op}({listed(node.args)})", _ATOM

    return text(expr)
