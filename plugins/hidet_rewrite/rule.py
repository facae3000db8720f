"""A rewrite rule as one row of a table: a name, a pattern, and its replacement."""

import inspect
import math
from collections.abc import Callable
from typing import TypeAlias

from hidet_core import DataType, MatchDict, OperatorPattern, SubgraphRewriteRule, Tensor, TensorPattern, known_values
from hidet_core.ir import Const, const, float32, float64

Source: TypeAlias = Callable[..., TensorPattern | list[TensorPattern]]
Target: TypeAlias = Callable[..., Tensor | None]

# Models write the root of two as anything from 1.4142 on. In 16 bits, all those spellings round to one number.
_TOLERANCES = {float32: 2e-5, float64: 1e-9}


def uniform_value(tensor: Tensor) -> Const | None:
    """The number that fills `tensor`, if that is known while compiling."""
    op = tensor.op
    formula = None if op is None or op.task is None or op.effectful else op.task.formula
    values = (formula.value,) if formula is not None and isinstance(formula.value, Const) else known_values(tensor)
    if values and isinstance(first := values[0], Const) and all(value is first for value in values):
        return first
    return None


class Number(TensorPattern):
    """Matches a tensor filled with `value`; or, if that is `rounded`, with what a model would write for it."""

    def __init__(self, value: float, *, rounded: bool = False) -> None:
        super().__init__()
        self._value, self._rounded = value, rounded

    def admits(self, tensor: Tensor, result: DataType) -> bool:
        found = uniform_value(tensor)
        if found is None or not (self._rounded and result.is_float()):
            return found is not None and found.value == self._value
        return math.isclose(found.value, const(self._value, result).value, rel_tol=_TOLERANCES.get(result, 0.0))


def apply(op_class: type, *inputs: TensorPattern) -> TensorPattern:
    return OperatorPattern(op_class, inputs).outputs[0]


class Rule(SubgraphRewriteRule):
    """`source(*operands)` builds the pattern. `target(y, *operands)` gets the matched result and operands.

    A source may return a list: the result, then inner values that the target gets after the operands.
    A replacement of another shape or dtype is dropped, so that no row need ask whether a constant broadcasts or
    promotes. The operands whose names are in `constant` match only weights and literals, and then no other does.
    """

    def __init__(self, name: str, source: Source, target: Target, *, constant: str = "", phase: str = "simplify"):
        super().__init__(name)
        self.phase, self._target = phase, target
        weights = constant.split()
        operands = [
            TensorPattern(is_const=operand in weights, is_symbolic=bool(weights) and operand not in weights)
            for operand in inspect.signature(source).parameters
        ]
        built = source(*operands)
        self._result, *inner = built if isinstance(built, list) else [built]
        self._arguments = operands + inner

    def source(self) -> list[TensorPattern]:
        return [self._result]

    def target(self, matched: MatchDict) -> list[Tensor] | None:
        old = matched[self._result]
        if not all(pattern.admits(x, old.dtype) for pattern, x in matched.items() if isinstance(pattern, Number)):
            return None
        new = self._target(old, *(matched[pattern] for pattern in self._arguments))
        return None if new is None or (new.shape, new.dtype) != (old.shape, old.dtype) else [new]
