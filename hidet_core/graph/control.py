"""The operators that a plan's program carries out. Each docstring names the function that traces it.

A subgraph's inputs are the operator's: for a loop, the carried values, and then for both whatever it captures. It
sees the sizes of the graph around it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from hidet_core.graph.flow_graph import FlowGraph
from hidet_core.graph.operator import ControlOp, current_recording
from hidet_core.graph.order import defining_outputs
from hidet_core.graph.sizes import declare
from hidet_core.ir.dtypes import DataType, int64
from hidet_core.ir.expr import Dim, Expr, ExprLike, Shape, Symbol
from hidet_core.ir.traverse import symbols_in
from hidet_core.tensor.tensor import Tensor

Op = TypeVar("Op", bound=ControlOp)
Types = Sequence[tuple[Shape, DataType]]

# The output of an operator that only binds sizes. It gives a graph something by which to hold that operator.
_NOTHING: Types = (((0,), int64),)


def declared(op: Op) -> Op:
    """`op`, whose symbols may be used as sizes from now on."""
    declare(op.defines, op.outputs[0], hold=current_recording() is None)
    return op


def subgraphs(op: object) -> dict[str, FlowGraph]:
    attributes = op.attrs if isinstance(op, ControlOp) else {}
    return {name: value for name, value in attributes.items() if isinstance(value, FlowGraph)}


def _sizes_seen(graph: FlowGraph) -> list[ExprLike]:
    """The sizes in a subgraph that it does not bind itself."""
    own = defining_outputs(graph.nodes)
    used = [*(size for op in graph.nodes for size in op._sizes()), *(guard.condition for guard in graph.guards)]
    return [symbol for symbol in symbols_in(used) if symbol not in own]


def _first_effect(*graphs: FlowGraph) -> int:
    return min(
        (op.effect_order for g in graphs for op in g.nodes if isinstance(op, ControlOp) and op.effect_order), default=0
    )


class BindOp(ControlOp):
    """`sizes_from`: the int64 elements of `x` become `symbols`."""

    def __init__(self, x: Tensor, *, symbols: tuple[Symbol, ...]) -> None:
        super().__init__([x], {"symbols": symbols}, _NOTHING, symbols)


class DrawOp(ControlOp):
    """`random_stream`: `symbol` becomes a number that it has not been before."""

    def __init__(self, *, symbol: Symbol, repeatable: bool, device: str) -> None:
        super().__init__([], {"symbol": symbol, "repeatable": repeatable, "device": device}, _NOTHING, (symbol,))


class IfOp(ControlOp):
    """`cond`. Where `shapes` have one of `symbols`, it takes that size of the result from the branch that ran."""

    def __init__(
        self,
        *captures: Tensor,
        condition: Expr,
        then: FlowGraph,
        otherwise: FlowGraph,
        shapes: tuple[Shape, ...],
        symbols: tuple[Symbol, ...],
        device: str,
    ) -> None:
        attributes = {"condition": condition, "then": then, "otherwise": otherwise, "shapes": shapes}
        types = [(shape, y.dtype) for shape, y in zip(shapes, then.outputs, strict=True)]
        uses = [condition, *_sizes_seen(then), *_sizes_seen(otherwise)]
        attributes |= {"symbols": symbols, "device": device}
        super().__init__(captures, attributes, types, symbols, uses, _first_effect(then, otherwise))


class LoopOp(ControlOp):
    """`loop`. The body gives the next values of the first `carried` inputs, and then the rows to be stacked.

    If the loop `stops`, the body's last output is an int64 that is 0 to end it before `count` trips. `index` counts
    them. Where `shapes` have another of `symbols`, that size of a carried value or a row follows the body's output.
    """

    def __init__(
        self,
        *inputs: Tensor,
        count: Dim,
        body: FlowGraph,
        carried: int,
        stops: bool,
        index: Symbol,
        shapes: tuple[Shape, ...],
        symbols: tuple[Symbol, ...],
        device: str,
    ) -> None:
        attributes: dict[str, Any] = {"count": count, "body": body, "carried": carried, "stops": stops}
        attributes |= {"index": index, "shapes": shapes, "symbols": symbols, "device": device}
        types = [(shape, y.dtype) for shape, y in zip(shapes, body.outputs, strict=False)]
        super().__init__(inputs, attributes, types, (index, *symbols), [count, *_sizes_seen(body)], _first_effect(body))


class HostCallOp(ControlOp):
    """`host_call`. `turn` is its effect order, under the name that saved graphs use."""

    def __init__(
        self, *inputs: Tensor, function: str, types: Types, attributes: Mapping[str, Any], turn: int, device: str
    ) -> None:
        settings = {"function": function, "types": types, "attributes": attributes, "turn": turn, "device": device}
        super().__init__(inputs, settings, types, effect_order=turn)
