"""Which operators a graph's outputs need, and in what order they can run."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from hidet_core.graph.operator import ControlOp, Operator
from hidet_core.ir.expr import Symbol
from hidet_core.tensor.tensor import Tensor


def operators_behind(
    outputs: Iterable[Tensor],
    given: Container[Tensor] = (),
    reads: Callable[[Operator], Sequence[Tensor]] = lambda op: op.inputs,
) -> list[Operator]:
    """The operators that compute `outputs` from the `given` tensors, each after those it `reads`."""
    order: list[Operator] = []
    seen: set[Operator] = set()
    stack = [(tensor, False) for tensor in reversed(list(outputs))]
    while stack:
        tensor, expanded = stack.pop()
        op = tensor.op
        if expanded:
            order.append(op)
        elif op is not None and op not in seen and tensor not in given:
            seen.add(op)
            stack.append((tensor, True))
            stack.extend((x, False) for x in reversed(reads(op)))
    return order


def deciders_in(nodes: Iterable[Operator]) -> dict[Symbol, Tensor]:
    """For each size that one of `nodes` binds, an output of that operator."""
    return {symbol: op.outputs[0] for op in nodes if isinstance(op, ControlOp) for symbol in op.defines}


def running_order(
    outputs: Sequence[Tensor],
    given: Container[Tensor],
    deciders: Mapping[Symbol, Tensor] | None = None,
    since: int = -1,
) -> list[Operator]:
    """`operators_behind`, together with those that bind the sizes in use, and with host calls in their own order.

    A size that none of them binds is sought among `deciders`, or else where it was traced, if that was after `since`.
    """
    nodes = operators_behind(outputs, given)
    if not any(op.late_sizes or isinstance(op, ControlOp) for op in nodes):
        return nodes
    found = deciders_in(nodes)

    def reads(op: Operator) -> list[Tensor]:
        for symbol, traced in op.late_sizes.items():
            decider = traced if deciders is None else deciders.get(symbol)
            if decider is not None and decider.op.serial > since:
                found.setdefault(symbol, decider)
        return [*(found[symbol] for symbol in op.late_sizes if symbol in found), *op.inputs]

    nodes = operators_behind(outputs, given, reads)
    calls = sorted((op for op in nodes if isinstance(op, ControlOp) and op.turn), key=lambda op: op.turn)
    return operators_behind([*(op.outputs[0] for op in calls), *outputs], given, reads) if calls else nodes
