"""Identities of arithmetic that hold for every value, NaN and infinity included.

So `x * 0` and `x - x` stay on floats, and so does `x + 0`, which makes a negative zero positive.
"""

import math
from functools import partial

import numpy as np

import hidet_ops as ops
from hidet_core import DataType, Tensor
from hidet_core.ir import const, promote
from hidet_ops.arithmetic import AbsOp, PowOp
from hidet_ops.quant import PrecisionCastOp
from hidet_ops.transform import CastOp
from hidet_rewrite.rule import Number, Rule, apply, uniform_value


def _operand(y: Tensor, x: Tensor) -> Tensor:
    return x


def _without_zero(neutral_sign: int, y: Tensor, x: Tensor, zero: Tensor) -> Tensor | None:
    """Only a zero of one sign leaves both zeros as they are."""
    number = uniform_value(zero)
    if number is None or number.value != 0:
        return None
    return x if not y.dtype.is_float() or math.copysign(1, number.value) == neutral_sign else None


def _alike(y: Tensor, *operands: Tensor) -> bool:
    """Whether nothing is promoted. A negation wraps in a narrow integer type, and would not in the wider one."""
    return not y.dtype.is_boolean() and all(x.dtype is y.dtype for x in operands)


def _multiplied_by_inverse(y: Tensor, x: Tensor, divisor: Tensor) -> Tensor | None:
    """Only a power of two has an exact inverse, and then only if that is in the type's range."""
    number = uniform_value(divisor)
    if number is None or not y.dtype.is_float() or abs(math.frexp(number.value)[0]) != 0.5:
        return None
    inverse = const(1 / number.value, y.dtype).value
    return x.astype(y.dtype) * inverse if inverse * number.value == 1 and _holds(y.dtype, divisor.dtype) else None


def _holds(wide: DataType, narrow: DataType) -> bool:
    """Whether `wide` has every value of `narrow`."""
    if narrow.is_boolean() or narrow is wide:
        return True
    if wide.is_float():
        return promote(wide, narrow) is wide if narrow.is_float() else narrow.nbytes < wide.nbytes
    return narrow.is_integer() and bool(np.can_cast(narrow.numpy, wide.numpy))


def _cast_once(y: Tensor, x: Tensor) -> Tensor | None:
    """The first of two casts can go if it loses nothing. A float that was an integer does not wrap like one."""
    if PrecisionCastOp in (type(y.op), type(y.op.inputs[0].op)):  # a back end drops these in pairs
        return None
    between = y.op.inputs[0].dtype
    wraps = x.dtype.is_integer() and between.is_float() and y.dtype.is_integer() and not _holds(y.dtype, x.dtype)
    return ops.cast(x, y.dtype) if _holds(between, x.dtype) and not wraps else None


RULES = [
    Rule("x + 0", lambda x, zero: x + zero, partial(_without_zero, -1)),
    Rule("x - 0", lambda x, zero: x - zero, partial(_without_zero, 1)),
    Rule("x * 1", lambda x: x * Number(1), _operand),
    Rule("x / 1", lambda x: x / Number(1), _operand),
    Rule("x ** 1", lambda x: apply(PowOp, x, Number(1)), _operand),
    Rule("x / 2 ** n", lambda x, divisor: x / divisor, _multiplied_by_inverse),
    Rule("-(-x)", lambda x: -(-x), _operand),  # noqa: B002 - two negations are meant
    Rule("a + (-b)", lambda a, b: a + -b, lambda y, a, b: a - b if _alike(y, a, b) else None),
    Rule("a - (-b)", lambda a, b: a - -b, lambda y, a, b: a + b if _alike(y, a, b) else None),
    Rule("(-a) * (-b)", lambda a, b: -a * -b, lambda y, a, b: a * b if _alike(y, a, b) else None),
    Rule("abs(abs(x))", lambda x: apply(AbsOp, apply(AbsOp, x)), lambda y, x: y.op.inputs[0]),
    Rule("cast(cast(x))", lambda x: apply(CastOp, apply(CastOp, x)), _cast_once),
]
