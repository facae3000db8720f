"""A private, mutable copy of a graph, in which replacing a tensor costs only as much as it has users."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from hidet_core.graph.flow_graph import FlowGraph, operators_behind
from hidet_core.graph.operator import Operator
from hidet_core.tensor.tensor import Tensor


class GraphEditor:
    """A mutable copy of a graph. Operators that nothing uses any more are dropped at once, so `users` is exact."""

    def __init__(self, graph: FlowGraph) -> None:
        self._graph = graph
        # Where each tensor stands among the inputs of each of its users, and among the outputs.
        self._users: defaultdict[Tensor, dict[Operator, list[int]]] = defaultdict(dict)
        self._positions: dict[Tensor, list[int]] = {}
        self._alive: set[Operator] = set()
        # An input may be the result of operators outside the graph, which no rule should see.
        copies = {x: Tensor(x.shape, x.dtype, x.device) for x in graph.inputs}
        self._inputs = {stand_in: x for x, stand_in in copies.items()}
        self._defined = set(self._inputs)
        for op in graph.nodes:
            self._adopt(op.retrace(copies))
        self._outputs = [copies.get(y, y) for y in graph.outputs]
        for position, y in enumerate(self._outputs):
            self._positions.setdefault(y, []).append(position)

    def operators(self) -> list[Operator]:
        """The live operators, each after those it reads."""
        return operators_behind(self._outputs)

    def is_alive(self, op: Operator) -> bool:
        """Whether `op` is still part of the graph."""
        return op in self._alive

    def users(self, tensor: Tensor) -> Collection[Operator]:
        """A view, good until the next `replace`."""
        return self._users.get(tensor, {}).keys()

    def is_output(self, tensor: Tensor) -> bool:
        """Whether `tensor` is one of the graph's outputs."""
        return tensor in self._positions

    def objection(self, operators: Sequence[Operator], results: Sequence[Tensor]) -> str | None:
        """Why `operators` cannot be replaced by something that gives only these of their `results`, or None."""
        inside = set(operators)
        # Work on weights is free, so it may be needed elsewhere too.
        for y in (y for op in inside for y in op.outputs if y not in results and not y.is_const):
            if self.is_output(y) or not inside.issuperset(self.users(y)):
                return "one of its inner values is used elsewhere"
        if len({y.op for y in results}) == 1:
            return None
        edge = {x for op in inside for x in op.inputs if x.op not in inside}
        # What every result is computed from cannot depend on any of them, and bounds the search.
        common = edge.intersection(*({x for op in operators_behind([y], edge) for x in op.inputs} for y in results))
        if inside.isdisjoint(operators_behind((x for x in edge - common if not x.is_const), common)):
            return None
        return "it would make a cycle: one of its inputs depends on one of its outputs"

    def replace(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> list[Operator]:
        """Make the users of each old tensor read the new one. Returns the operators that joined the graph."""
        moves = {a: b for a, b in zip(old, new, strict=True) if a is not b}
        # All are taken out first: a new operator may read an old tensor, and one old tensor may replace another.
        uses = [(b, self._users.pop(a, {}), self._positions.pop(a, [])) for a, b in moves.items()]
        added = operators_behind(new, self._defined)
        for op in added:
            self._adopt(op)
        for tensor, users, positions in uses:
            for user, places in users.items():
                for place in places:
                    user.inputs[place] = tensor
                self._users[tensor].setdefault(user, []).extend(places)
            for position in positions:
                self._outputs[position] = tensor
                self._positions.setdefault(tensor, []).append(position)
        self._drop_unused([*old, *new])
        return added

    def finish(self) -> FlowGraph:
        """The edited graph."""
        # Traced once more, since a tensor may have become constant when an operator above it did.
        final = dict(self._inputs)
        for op in self.operators():
            op.retrace(final)
        return self._graph.with_outputs([final.get(y, y) for y in self._outputs])

    def _adopt(self, op: Operator) -> None:
        self._alive.add(op)
        self._defined.update(op.outputs)
        for place, x in enumerate(op.inputs):
            self._users[x].setdefault(op, []).append(place)

    def _drop_unused(self, suspects: list[Tensor]) -> None:
        while suspects:
            op = suspects.pop().op
            if op in self._alive and not any(self._users.get(y) or self.is_output(y) for y in op.outputs):
                self._alive.remove(op)
                self._defined.difference_update(op.outputs)
                for x in op.inputs:
                    self._users[x].pop(op, None)
                suspects += op.inputs
