"""What the core knows of work that is handed to a library: the partitioner's hook, and the task that becomes a call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from attrs import frozen

from hidet_core.graph.flow_graph import FlowGraph
from hidet_core.graph.operator import Operator
from hidet_core.ir.fusion import Fusion
from hidet_core.ir.task import Task
from hidet_core.plugin.registry import Hook
from hidet_core.runtime.plan import Declined, ExternalCall, ExternalOperand
from hidet_core.tensor.tensor import Tensor


@frozen
class Partitioner:
    """What `compile` calls when it is given `libraries`.

    `check(libraries, backend, runs_here)` raises before the model is read if they cannot be used.
    `partition(graph, libraries)` returns the optimised graph with their share of it cut out.
    """

    name: str
    check: Callable[[Sequence[str], str, bool], object]
    partition: Callable[[FlowGraph, Sequence[str]], FlowGraph]
    priority: int = 0


PARTITIONERS = Hook.of("register_partitioner", Partitioner)


class PartitionOp(Operator):
    """The base of operators that a partitioner has cut out. No rule sees inside one, so its precision is fixed."""


class ExternalTask(Task):
    """A task that becomes a call into `library`, whose plugin is `provider`, instead of a kernel.

    `operators` has the name and attributes of each operator in it, and `main` is the position of the principal one.
    `orders` has the order in which the axes of each input, and then of each output, are stored.
    """

    is_opaque = True
    library: str
    provider: str
    operators: tuple[tuple[str, Mapping[str, Any]], ...]
    main: int
    orders: Sequence[Sequence[int]]

    def call(self, fusion: Fusion, tensors: Sequence[Tensor]) -> ExternalCall:
        """The call that the step of `fusion` makes, given that step's `tensors`."""
        buffers = [(fusion.inputs + fusion.outputs).index(fusion.direct[node]) for node in self.inputs + self.outputs]
        operands = tuple(
            ExternalOperand(buffer, tuple(order), tensors[buffer].storage is not None)
            for buffer, order in zip(buffers, self.orders, strict=True)
        )
        count = len(self.inputs)
        return ExternalCall(self.library, self.operators, self.main, operands[:count], operands[count:])


def declined_in(graph: FlowGraph) -> tuple[Declined, ...]:
    """The matches that a partitioner turned down. It leaves them in the graph's settings, as plain tuples."""
    return tuple(Declined(*each) for each in graph.configs.get("declined", ()))
