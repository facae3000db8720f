"""Elementwise operators that give booleans. The logical ones take any nonzero number for true."""

import operator

from hidet_core.ir import Expr, boolean, cast, primitives
from hidet_ops.elementwise import BinaryOp, UnaryOp, binary, unary

__all__ = [
    "EqualOp",
    "GreaterEqualOp",
    "GreaterOp",
    "IsfiniteOp",
    "IsinfOp",
    "IsnanOp",
    "LessEqualOp",
    "LessOp",
    "LogicalAndOp",
    "LogicalNotOp",
    "LogicalOrOp",
    "LogicalXorOp",
    "NotEqualOp",
]


def _truth(x: Expr) -> Expr:
    return cast(x, boolean)


class EqualOp(BinaryOp):
    commutative = True
    formula = staticmethod(operator.eq)


class NotEqualOp(BinaryOp):
    commutative = True
    formula = staticmethod(operator.ne)


class LessOp(BinaryOp):
    formula = staticmethod(operator.lt)


class LessEqualOp(BinaryOp):
    formula = staticmethod(operator.le)


class GreaterOp(BinaryOp):
    formula = staticmethod(operator.gt)


class GreaterEqualOp(BinaryOp):
    formula = staticmethod(operator.ge)


class LogicalAndOp(BinaryOp):
    commutative = True
    formula = staticmethod(lambda x, y: _truth(x) & _truth(y))


class LogicalOrOp(BinaryOp):
    commutative = True
    formula = staticmethod(lambda x, y: _truth(x) | _truth(y))


class LogicalXorOp(BinaryOp):
    commutative = True
    formula = staticmethod(lambda x, y: _truth(x) != _truth(y))


class LogicalNotOp(UnaryOp):
    formula = staticmethod(lambda x: ~_truth(x))


class IsnanOp(UnaryOp):
    formula = staticmethod(primitives.isnan)


class IsinfOp(UnaryOp):
    formula = staticmethod(primitives.isinf)


class IsfiniteOp(UnaryOp):
    formula = staticmethod(primitives.isfinite)


equal = binary(EqualOp)
not_equal = binary(NotEqualOp)
less = binary(LessOp)
less_equal = binary(LessEqualOp)
greater = binary(GreaterOp)
greater_equal = binary(GreaterEqualOp)
logical_and = binary(LogicalAndOp)
logical_or = binary(LogicalOrOp)
logical_xor = binary(LogicalXorOp)
logical_not = unary(LogicalNotOp)
isnan = unary(IsnanOp)
isinf = unary(IsinfOp)
isfinite = unary(IsfiniteOp)
