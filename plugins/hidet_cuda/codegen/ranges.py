"""Which indices fit in 32 bits. A GPU has no wider integer arithmetic, so the rest take twice the registers.

Every int64 expression gets an interval. Nothing is assumed of a symbolic size, so a narrow index is always right.
"""

from functools import lru_cache

from hidet_core.ir import Call, Const, Expr, Symbol, Var, int64
from hidet_lang.ir import Coordinate

# A narrow loop counter must be able to go one past its last value.
_LIMIT = 2**31 - 2
_ANYTHING = -(2**63), 2**63


@lru_cache(maxsize=1 << 16)
def _interval(expr: Expr) -> tuple[int, int]:
    match expr:
        case Const(value):
            return int(value), int(value)
        case Symbol():
            return 0, _ANYTHING[1]
        case Var(extent=Expr() as extent):
            last = max(0, _interval(extent)[1] - 1)
            return 0, min(last, _LIMIT) if isinstance(expr, Coordinate) else last
        case Call("cond" | "select", (_, a, b)):
            return min(_interval(a)[0], _interval(b)[0]), max(_interval(a)[1], _interval(b)[1])
        case Call(op, (a, b)) if a.dtype is int64:
            low, high = _combined(op, *_interval(a), *_interval(b))
            return (low, high) if _ANYTHING[0] <= low and high <= _ANYTHING[1] else _ANYTHING  # or it may have wrapped
    return _ANYTHING


def _combined(op: str, a_low: int, a_high: int, b_low: int, b_high: int) -> tuple[int, int]:
    match op:
        case "add":
            return a_low + b_low, a_high + b_high
        case "sub":
            return a_low - b_high, a_high - b_low
        case "mul":
            corners = [a * b for a in (a_low, a_high) for b in (b_low, b_high)]
            return min(corners), max(corners)
        case "min":
            return min(a_low, b_low), min(a_high, b_high)
        case "max":
            return max(a_low, b_low), max(a_high, b_high)
        case "floordiv":
            reach = max(-a_low, a_high)
            return (min(0, a_low // b_low), max(0, a_high // b_low)) if b_low > 0 else (-reach, reach)
        case "bitand" | "bitor" | "bitxor":
            span = 1 << max(abs(end) for end in (a_low, a_high, b_low, b_high)).bit_length()
            return 0 if min(a_low, b_low) >= 0 else -span, span - 1
    return _ANYTHING


def is_narrow(expr: Expr) -> bool:
    if expr.dtype is not int64:
        return False
    low, high = _interval(expr)
    return -low <= _LIMIT and high <= _LIMIT
