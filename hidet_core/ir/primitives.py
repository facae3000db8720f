"""The mathematical functions of compute definitions and kernels. Integers are cast to float32 where needed."""

from collections.abc import Callable

from hidet_core.ir.expr import Expr, ExprLike, as_expr, call, logical_not


def _unary(op: str) -> Callable[[ExprLike], Expr]:
    def function(x: ExprLike) -> Expr:
        return call(op, x)

    function.__doc__ = f"The expression `{op}(x)`."
    return function


def _binary(op: str) -> Callable[[ExprLike, ExprLike], Expr]:
    def function(a: ExprLike, b: ExprLike) -> Expr:
        return call(op, a, b)

    function.__doc__ = f"The expression `{op}(a, b)`."
    return function


abs, sqrt, erf = map(_unary, ("abs", "sqrt", "erf"))
exp, expm1, log, log2, log10, log1p = map(_unary, ("exp", "expm1", "log", "log2", "log10", "log1p"))
floor, ceil, trunc, round = map(_unary, ("floor", "ceil", "trunc", "round"))  # round goes half to even
sin, cos, tan, asin, acos, atan = map(_unary, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_unary, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
min, max, pow, fmod, atan2 = map(_binary, ("min", "max", "pow", "fmod", "atan2"))


def rsqrt(x: ExprLike) -> Expr:
    """`1 / sqrt(x)`."""
    return call("div", 1.0, sqrt(x))


def isnan(x: ExprLike) -> Expr:
    """Whether `x` is NaN."""
    return call("ne", x, x)


def isinf(x: ExprLike) -> Expr:
    """Whether `x` is an infinity of either sign."""
    return call("eq", abs(x), float("inf"))


def isfinite(x: ExprLike) -> Expr:
    """Whether `x` is neither infinite nor NaN. An integer always is."""
    return call("lt", abs(x), float("inf")) if as_expr(x).dtype.is_float() else logical_not(False)
