"""Tell embedding tables from other constants that are read by index, such as masks and rotary angles.

That takes the whole graph, which a rule does not see. So each table is marked, for all of its readers: a matmul's rule
can then tell that its weight is tied to an embedding, and must be narrowed in the same way.
"""

from functools import cache

from hidet_core import FlowGraph, Operator, Task, Tensor, compute, input_like, known_values
from hidet_ops.activation import SoftmaxOp
from hidet_ops.attention import AttentionOp
from hidet_ops.transform import TakeOp


class TableOp(Operator):
    """The identity on an embedding table. It exists only while the precision is applied."""

    def __init__(self, table: Tensor) -> None:
        node = input_like(table, "table")
        super().__init__([table], {}, Task("table", [node], [compute("y", node.shape, lambda *i: node[i])]))


def is_derived(x: Tensor) -> bool:
    """Whether `x` is a constant that operators make from no weight, as the matrix of a Fourier transform is."""
    if not x.is_const or x.op is None:
        return False
    pending, seen = [x], {x}
    while pending:
        if (y := pending.pop()).op is not None:
            pending += set(y.op.inputs) - seen
            seen.update(y.op.inputs)
        elif known_values(y) is None:
            return False
    return True


def is_weight_matrix(w: Tensor) -> bool:
    """Whether `w` is a matrix of floats that is worth narrowing."""
    is_matrix = w.is_const and w.ndim == 2 and w.dtype.is_float() and w.size != 0
    return is_matrix and known_values(w) is None and not is_derived(w)


def feeding(graph: FlowGraph, *kinds: type[Operator]) -> set[Tensor]:
    """The tensors that reach an operator of these `kinds` through injective ops alone."""
    reaching: set[Tensor] = set()
    for op in reversed(graph.nodes):
        if isinstance(op, kinds) or (op.task and op.task.formula and op.outputs[0] in reaching):
            reaching.update(op.inputs)
    return reaching


def mark_tables(graph: FlowGraph) -> FlowGraph:
    lookups = [op for op in graph.nodes if isinstance(op, TakeOp) and op.attrs["axis"] == 0]
    tables = {op.inputs[0] for op in lookups if is_weight_matrix(op.inputs[0]) and not op.outputs[0].is_const}
    tables -= feeding(graph, AttentionOp, SoftmaxOp)  # an embedding passes a GEMM first
    marked = cache(lambda x: TableOp(x).outputs[0])

    def read_marked(op: Operator, inputs: list[Tensor]) -> list[Tensor] | None:
        if tables.isdisjoint(op.inputs):
            return None
        return op.with_inputs(
            [marked(x) if old in tables else x for x, old in zip(inputs, op.inputs, strict=True)]
        ).outputs

    return graph.transform(read_marked)
