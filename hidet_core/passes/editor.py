"""A private, mutable copy of a graph, in which replacing a tensor costs only as much as it has users."""

from collections import defaultdict
from collections.abc import Sequence

from hidet_core.graph.flow_graph import FlowGraph, operators_behind
from hidet_core.graph.operator import Operator
from hidet_core.tensor.tensor import Tensor


class GraphEditor:
    """Operators that nothing uses any more are dropped at once, so `users` is always exact."""

    def __init__(self, graph: FlowGraph) -> None:
        self._graph = graph
        self._users: defaultdict[Tensor, dict[Operator, None]] = defaultdict(dict)
        self._alive: set[Operator] = set()
        # An input may be the result of operators outside the graph, which no rule should see.
        copies = {x: Tensor(x.shape, x.dtype, x.device) for x in graph.inputs}
        self._inputs = {stand_in: x for x, stand_in in copies.items()}
        self._defined = set(self._inputs)
        for op in graph.nodes:
            self._adopt(op.retrace(copies))
        self._outputs = [copies.get(y, y) for y in graph.outputs]
        self._output_set = set(self._outputs)

    def operators(self) -> list[Operator]:
        """The live operators, each after those it reads."""
        return operators_behind(self._outputs)

    def is_alive(self, op: Operator) -> bool:
        return op in self._alive

    def users(self, tensor: Tensor) -> list[Operator]:
        return list(self._users.get(tensor, ()))

    def is_output(self, tensor: Tensor) -> bool:
        return tensor in self._output_set

    def replace(self, old: Sequence[Tensor], new: Sequence[Tensor]) -> list[Operator]:
        """Make the users of each old tensor read the new one. Returns the operators that joined the graph."""
        moves = {a: b for a, b in zip(old, new, strict=True) if a is not b}
        # The new operators may themselves read an old tensor, and must go on doing so.
        users = dict.fromkeys(user for a in moves for user in self._users.pop(a, ()))
        added = operators_behind(new, self._defined)
        for op in added:
            self._adopt(op)
        # All at once, since what replaces one tensor may be another of the old ones.
        for user in users:
            user.inputs = [moves.get(x, x) for x in user.inputs]
            self._adopt(user)
        if not self._output_set.isdisjoint(moves):
            self._outputs = [moves.get(y, y) for y in self._outputs]
            self._output_set = set(self._outputs)
        self._drop_unused([*old, *new])
        return added

    def finish(self) -> FlowGraph:
        # Traced once more, since a tensor may have become constant when an operator above it did.
        final = dict(self._inputs)
        for op in self.operators():
            op.retrace(final)
        return self._graph.with_outputs([final.get(y, y) for y in self._outputs])

    def _adopt(self, op: Operator) -> None:
        self._alive.add(op)
        self._defined.update(op.outputs)
        for x in op.inputs:
            self._users[x][op] = None

    def _drop_unused(self, suspects: list[Tensor]) -> None:
        while suspects:
            op = suspects.pop().op
            if op in self._alive and not any(self._users.get(y) or y in self._output_set for y in op.outputs):
                self._alive.remove(op)
                self._defined.difference_update(op.outputs)
                for x in op.inputs:
                    self._users[x].pop(op, None)
                suspects += op.inputs
