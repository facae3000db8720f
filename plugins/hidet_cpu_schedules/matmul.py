"""Matmul on packed panels. The tiling is that of `product`."""

import hidet_ops as ops
from hidet_core import Operator, ResolveRule, Task, Tensor, TensorNode, compute, input_like, reduce
from hidet_core.ir import Expr, Shape, broadcast_indices, float32, ravel, unravel, volume
from hidet_cpu_schedules.microkernel import RegisterTile, register_tile
from hidet_cpu_schedules.packing import pack
from hidet_cpu_schedules.product import Product, product_schedule
from hidet_ops.transform import TransposeOp


class PackedMatmulTask(Task):
    def __init__(self, a: TensorNode, b: TensorNode, shape: Shape, tile: RegisterTile) -> None:
        def element(*indices: Expr) -> Expr:
            *batch, i, j = indices
            left, right = broadcast_indices(batch, a.shape[:-2]), broadcast_indices(batch, b.shape[:-3])
            panel, place = j // tile.width, j % tile.width
            return reduce([b.shape[-2]], lambda k: a[*left, i, k] * b[*right, panel, k, place], "sum")

        super().__init__("matmul", [a, b], [compute("c", shape, element)], attributes={"tile": tile})


class PackedMatmulOp(Operator):
    """`a @ b`, of `shape`, where `b` has been packed for `tile`."""

    def __init__(self, a: Tensor, b: Tensor, shape: Shape, tile: RegisterTile) -> None:
        task = PackedMatmulTask(input_like(a, "a"), input_like(b, "b"), shape, tile)
        super().__init__([a, b], {"shape": shape, "tile": tile}, task)


def computes_in_float32(op: Operator) -> bool:
    """Products of 16-bit floats are summed in float32 in any case, so widening their operands changes nothing."""
    dtype = op.outputs[0].dtype
    return dtype.is_float() and dtype.nbytes <= 4 and all(x.dtype is dtype for x in op.inputs)


def _is_dot_products(a: Tensor, b: Tensor) -> bool:
    """Whether one row meets rows that a run has transposed. Reading them as they lie costs less than packing them."""
    swapped = isinstance(b.op, TransposeOp) and tuple(b.op.attrs["axes"]) == (
        *range(b.ndim - 2),
        b.ndim - 1,
        b.ndim - 2,
    )
    return swapped and not b.is_const and a.shape[-2:-1] in ((), (1,)) and a.shape[-1] == b.shape[-2]


class PackMatmul(ResolveRule):
    phase = "packing"
    backend = "cpu"

    def resolve(self, op: Operator) -> list[Tensor] | None:
        (a, b), (c,) = op.inputs, op.outputs
        # A vector on the right would fill one lane of a panel. The generic kernel vectorises along it.
        if not computes_in_float32(op) or b.ndim == 1 or b.shape[-1] == 1:
            return None
        if _is_dot_products(a, b):
            return [ops.sum(a.astype(float32) * b.op.inputs[0].astype(float32), -1).reshape(c.shape).astype(c.dtype)]
        tile = register_tile(self.get_config("target"), b.shape[-1])
        shape = c.shape if a.ndim > 1 else (*c.shape[:-1], 1, c.shape[-1])
        rows = a if a.ndim > 1 else ops.unsqueeze(a, 0)
        product = PackedMatmulOp(rows.astype(float32), pack(b.astype(float32), tile.width), shape, tile).outputs[0]
        return [(product if a.ndim > 1 else ops.reshape(product, c.shape)).astype(c.dtype)]


def _product(task: PackedMatmulTask) -> Product:
    (a, b), (c,) = task.inputs, task.outputs
    # The innermost batch axes along which `b` does not change are just more rows.
    own = (1,) * (c.ndim + 1 - b.ndim) + b.shape[:-3]
    split = max((axis + 1 for axis, size in enumerate(own) if size != 1), default=0)
    batches, rows = c.shape[:split], c.shape[split:-1]

    def row_start(batch: Expr, row: Expr) -> Expr:
        *outer, i = *unravel(batch, batches), *unravel(row, rows)
        return ravel([*broadcast_indices(outer, a.shape[:-2]), i, 0], a.shape)

    def first_panel(batch: Expr) -> Expr:
        return ravel([*broadcast_indices(unravel(batch, batches), own[:split]), 0], [*own[:split], b.shape[-3]])

    return Product(
        tile=task.attrs["tile"],
        batches=volume(batches),
        rows=volume(rows),
        columns=c.shape[-1],
        depth=b.shape[-2],
        a=a,
        b=b,
        c=c,
        row_start=row_start,
        first_panel=first_panel,
        place=lambda batch, row, column: (*unravel(batch, batches), *unravel(row, rows), column),
    )


SCHEDULE = product_schedule("packed_matmul", PackedMatmulTask, _product)
