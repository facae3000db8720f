"""A table that is both looked up and multiplied, as a tied embedding is, is kept once: lookups read its panels."""

from hidet_core import FlowGraph, GraphPass, Operator, PassContext, Task, Tensor, compute, input_like, recording
from hidet_core.ir import Expr, Load, cast, float32, replace_loads
from hidet_cpu_schedules.encoding import Encoding
from hidet_cpu_schedules.matmul import PackedMatmulOp
from hidet_cpu_schedules.matmul_rules import pack_product, transposed_from
from hidet_cpu_schedules.microkernel import RegisterTile
from hidet_ops.matmul import MatmulOp
from hidet_ops.quant import QuantizedMatmulOp
from hidet_ops.transform import TakeOp


class TakeFromPanelsOp(Operator):
    """The lookup `task`, whose table has been transposed and packed."""

    def __init__(self, panels: Tensor, ids: Tensor, task: Task, tile: RegisterTile, encoding: Encoding) -> None:
        nodes, (stage,) = [input_like(panels, "panels"), input_like(ids, "ids")], task.stages.values()

        def read(load: Load) -> Expr:
            if load.tensor is task.inputs[1]:
                return nodes[1][load.indices]
            row, column = load.indices
            return cast(encoding.element(nodes[0], [], column, row, tile.width), load.dtype)

        y = compute("y", stage.shape, lambda *indices: replace_loads(stage.at(indices), read))
        lookup = Task(task.name, nodes, [y], guards=task.guards)
        super().__init__([panels, ids], {"task": task, "tile": tile, "encoding": encoding}, lookup)


def _is_lookup(op: Operator) -> bool:
    return isinstance(op, TakeOp) and op.inputs[0].is_const and op.inputs[0].ndim == 2 and not op.outputs[0].is_const


def _packed_table(op: Operator) -> Tensor | None:
    """The tensor whose transpose `op` would pack into panels, if those would keep its every value."""
    table = transposed_from(op.inputs[1]) if isinstance(op, MatmulOp | QuantizedMatmulOp) else None
    return table if table is not None and (table.dtype is float32 or table.dtype.nbytes < float32.nbytes) else None


def _share_tables(graph: FlowGraph, context: PassContext) -> FlowGraph:
    target, tables = context.configs["target"], {op.inputs[0] for op in graph.nodes if _is_lookup(op)}
    # Packing a product once shows how its table will be kept, which the lookups before it must know.
    packed: dict[Tensor, PackedMatmulOp] = {}
    products: dict[Operator, Tensor] = {}
    for op in graph.nodes:
        if (table := _packed_table(op)) in tables and table not in packed:
            with recording(op.sources) as made:
                pack_product(op, target)
            if product := next((each for each in made.operators if isinstance(each, PackedMatmulOp)), None):
                packed[table], products[op] = product, table
    if not packed:
        return graph

    new: dict[Tensor, Tensor] = {}
    for op in graph.nodes:
        if op.outputs[0].is_const:
            continue
        twin = op.retrace(new)
        with recording(op.sources):
            if _is_lookup(op) and op.task and (product := packed.get(op.inputs[0])):
                settings = product.attrs["tile"], product.attrs["encoding"]
                new[op.outputs[0]] = TakeFromPanelsOp(product.inputs[1], twin.inputs[1], op.task, *settings).outputs[0]
            elif op in products:
                new[op.outputs[0]] = _on_panels(twin, packed[products[op]].inputs[1], context)
    return graph.with_outputs([new.get(y, y) for y in graph.outputs])


def _on_panels(op: Operator, panels: Tensor, context: PassContext) -> Tensor:
    """`op`, packed, and reading `panels` in place of an equal packing of its own."""
    with recording(op.sources) as made:
        result = pack_product(op, context.configs["target"])
    assert result is not None
    new = {next(each for each in made.operators if isinstance(each, PackedMatmulOp)).inputs[1]: panels}
    for each in made.operators:
        if not new.keys().isdisjoint(each.inputs):
            each.retrace(new)
    return new[result]


SHARE_TABLES = GraphPass("share_tied_tables", _share_tables, phase="algorithm", backend="cpu", priority=-1)
