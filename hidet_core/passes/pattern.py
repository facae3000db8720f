"""Patterns of operators, and their matcher."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from hidet_core.errors import HidetTypeError, HidetValueError
from hidet_core.graph.operator import Operator
from hidet_core.passes.editor import GraphEditor
from hidet_core.tensor.dispatch import find_operator
from hidet_core.tensor.tensor import Tensor

# From each TensorPattern to a Tensor, and from each OperatorPattern to an Operator.
MatchDict: TypeAlias = dict[Any, Any]


class TensorPattern:
    """Stands for a tensor. `is_const` admits only weights and what follows from them; `is_symbolic`, only the rest."""

    def __init__(
        self, is_const: bool = False, is_symbolic: bool = False, trace: tuple[OperatorPattern, int] | None = None
    ) -> None:
        if is_const and is_symbolic:
            raise HidetValueError("a pattern cannot be both constant and symbolic")
        self.is_const, self.is_symbolic, self.trace = is_const, is_symbolic, trace

    @staticmethod
    def tensor(is_const: bool = False, is_symbolic: bool = False) -> TensorPattern:
        """A leaf of a pattern, which matches any tensor that the flags admit."""
        return TensorPattern(is_const, is_symbolic)

    @staticmethod
    def tensors(num: int, is_const: bool = False, is_symbolic: bool = False) -> list[TensorPattern]:
        """`num` separate leaves."""
        return [TensorPattern(is_const, is_symbolic) for _ in range(num)]

    def op(self) -> OperatorPattern | None:
        """The pattern of the operator that produces this tensor, if there is one."""
        return None if self.trace is None else self.trace[0]

    def _apply(self, name: str, *others: TensorPattern) -> TensorPattern:
        op_class = find_operator(name).op_class
        assert op_class is not None
        return OperatorPattern(op_class, [self, *others]).outputs[0]

    def __add__(self, other: TensorPattern) -> TensorPattern:
        return self._apply("add", other)

    def __sub__(self, other: TensorPattern) -> TensorPattern:
        return self._apply("subtract", other)

    def __mul__(self, other: TensorPattern) -> TensorPattern:
        return self._apply("multiply", other)

    def __truediv__(self, other: TensorPattern) -> TensorPattern:
        return self._apply("divide", other)

    def __neg__(self) -> TensorPattern:
        return self._apply("negative")


class OperatorPattern:
    """Stands for an operator of class `op_cls` on `inputs`; in either order, if the operator is commutative."""

    def __init__(self, op_cls: type, inputs: Sequence[TensorPattern], num_outputs: int = 1) -> None:
        if not (isinstance(op_cls, type) and issubclass(op_cls, Operator)):
            raise HidetTypeError(f"a pattern needs a subclass of Operator, not {op_cls!r}")
        if not isinstance(inputs, list | tuple) or not all(isinstance(x, TensorPattern) for x in inputs):
            raise HidetTypeError(
                f"the inputs of a {op_cls.__name__} pattern must be a list of TensorPatterns, not {inputs!r}"
            )
        self.op_cls, self.inputs = op_cls, list(inputs)
        self.outputs = [TensorPattern(trace=(self, i)) for i in range(num_outputs)]


def op_pattern(op_cls: type, input_patterns: Sequence[TensorPattern], num_outputs: int = 1) -> Any:
    """The output of a new `OperatorPattern`, or the list of them if there are several."""
    outputs = OperatorPattern(op_cls, input_patterns, num_outputs).outputs
    return outputs[0] if num_outputs == 1 else outputs


class Matcher:
    """Finds the ways to lay a connected pattern over a graph, from the operator of its first output.

    It works upwards through producers. The operators of further outputs are then sought among the users of what
    has been matched. Distinct operator patterns match distinct operators.
    """

    def __init__(self, outputs: Sequence[TensorPattern]) -> None:
        if (
            not isinstance(outputs, list | tuple)
            or not outputs
            or not all(isinstance(y, TensorPattern) and y.trace for y in outputs)
        ):
            raise HidetValueError("a source must be a list of the outputs of operator patterns")
        self.outputs = list(outputs)
        above = list(self._above(outputs))
        self.root = above[0]
        self._patterns = list(dict.fromkeys(reversed(above)))[::-1]  # each before all that it reads
        self._inputs = [x for pattern in self._patterns for x in pattern.inputs if x.trace is None]

        # (operator pattern, one of its inputs that will have been matched by then)
        self._descents: list[tuple[OperatorPattern, TensorPattern]] = []
        reached = set(self._above(outputs[:1]))
        while remaining := [pattern for pattern in self._patterns if pattern not in reached]:
            known = {x for pattern in reached for x in pattern.inputs + pattern.outputs}
            descent = next(((pattern, x) for pattern in remaining for x in pattern.inputs if x in known), None)
            if descent is None:
                raise HidetValueError("the outputs of a source must be connected, by a shared input for example")
            self._descents.append(descent)
            reached.update(self._above(descent[0].outputs))

    @staticmethod
    def _above(tensors: Sequence[TensorPattern]) -> Iterator[OperatorPattern]:
        for tensor in tensors:
            if tensor.trace is not None:
                yield tensor.trace[0]
                yield from Matcher._above(tensor.trace[0].inputs)

    def leaves(self) -> list[TensorPattern]:
        """The patterns that stand for inputs, from left to right."""

        def below(tensors: Sequence[TensorPattern]) -> Iterator[TensorPattern]:
            for tensor in tensors:
                yield from [tensor] if tensor.trace is None else below(tensor.trace[0].inputs)

        return list(dict.fromkeys(below(self.outputs)))

    def operators(self, matched: MatchDict) -> list[Operator]:
        """The matched operators, those nearest the inputs first."""
        return [matched[pattern] for pattern in reversed(self._patterns)]

    def matches(self, op: Operator, editor: GraphEditor) -> Iterator[MatchDict]:
        """Each match whose first output is computed by `op`."""
        for partial in self._operator(self.root, op, {}):
            for matched in self._descend(self._descents, partial, editor):
                # If an input of the match is one of its own values, replacing the match could not remove that.
                if set(self.operators(matched)).isdisjoint(matched[x].op for x in self._inputs):
                    yield matched

    def _descend(
        self, descents: list[tuple[OperatorPattern, TensorPattern]], matched: MatchDict, editor: GraphEditor
    ) -> Iterator[MatchDict]:
        if not descents:
            yield matched
            return
        pattern, shared = descents[0]
        for user in editor.users(matched[shared]):
            for extended in self._operator(pattern, user, matched):
                yield from self._descend(descents[1:], extended, editor)

    def _operator(self, pattern: OperatorPattern, op: Operator | None, matched: MatchDict) -> Iterator[MatchDict]:
        if pattern in matched:
            yield from [matched] if matched[pattern] is op else []
        elif (
            isinstance(op, pattern.op_cls)
            and (len(op.inputs), len(op.outputs)) == (len(pattern.inputs), len(pattern.outputs))
            and op not in matched.values()
        ):
            matched = matched | {pattern: op} | dict(zip(pattern.outputs, op.outputs, strict=True))
            yield from self._tensors(pattern.inputs, op.inputs, matched)
            if op.commutative and op.inputs[0] is not op.inputs[-1]:
                yield from self._tensors(pattern.inputs, op.inputs[::-1], matched)

    def _tensors(self, patterns: list[TensorPattern], tensors: list[Tensor], matched: MatchDict) -> Iterator[MatchDict]:
        if not patterns:
            yield matched
            return
        for extended in self._tensor(patterns[0], tensors[0], matched):
            yield from self._tensors(patterns[1:], tensors[1:], extended)

    def _tensor(self, pattern: TensorPattern, tensor: Tensor, matched: MatchDict) -> Iterator[MatchDict]:
        if pattern in matched:
            yield from [matched] if matched[pattern] is tensor else []
        elif pattern.trace is not None:
            yield from (
                found for found in self._operator(pattern.trace[0], tensor.op, matched) if found[pattern] is tensor
            )
        elif not (pattern.is_symbolic if tensor.is_const else pattern.is_const):
            yield matched | {pattern: tensor}
