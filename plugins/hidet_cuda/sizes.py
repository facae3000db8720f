"""The sizes of a launch, as plain data that is quick to evaluate for each new shape.

One is a number; `["size", i]`, a size of the kernel; `[op, *operands]` on indices; or, for any other primitive,
`["typed", op, [the result's dtype, the operands'...], *operands]`.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from hidet_core import UnsupportedError, data_type
from hidet_core.ir import Call, Const, Expr, Var, boolean, int64, substitute

_OPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "eq", "ne", "lt", "le")},
    **{name: getattr(operator, f"{name}_") for name in ("and", "or", "not")},
    **dict.fromkeys(("cond", "select"), lambda test, a, b: a if test else b),
    "floordiv": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
}


def encode(expr: Expr, position: Callable[[Expr], int]) -> Any:
    """`position` numbers the kernel's sizes."""
    if isinstance(expr, Const):
        return expr.value if expr.dtype.is_float() else int(expr.value)
    if not isinstance(expr, Call):
        return ["size", position(expr)]
    operands, types = [encode(arg, position) for arg in expr.args], [x.dtype for x in (expr, *expr.args)]
    if expr.op in _OPS and all(dtype in (int64, boolean) for dtype in types):
        return [expr.op, *operands]
    return ["typed", expr.op, [dtype.name for dtype in types], *operands]


def _folded(op: str, types: Sequence[str], values: Sequence[Any]) -> Any:
    """By the core's own rules, which are slower."""
    result, *given = map(data_type, types)
    names = tuple(Var("operand", dtype) for dtype in given)
    folded = substitute(Call(op, names, result), dict(zip(names, values, strict=True)))
    if not isinstance(folded, Const):
        raise UnsupportedError(f"the shape of a launch must be arithmetic on sizes, which {op} is not")
    return folded.value


def positions_in(encoded: Any) -> list[int]:
    """Those of the kernel's sizes that are read by a size, or by nested lists of sizes."""
    match encoded:
        case ["size", position]:
            return [position]
        case [*parts]:
            return [position for part in parts for position in positions_in(part)]
    return []


def evaluate(encoded: Any, sizes: Sequence[int]) -> Any:
    match encoded:
        case ["size", position]:
            return sizes[position]
        case ["typed", op, types, *operands]:
            return _folded(op, types, [evaluate(x, sizes) for x in operands])
        case [op, *operands]:
            return _OPS[op](*(evaluate(x, sizes) for x in operands))
    return encoded
