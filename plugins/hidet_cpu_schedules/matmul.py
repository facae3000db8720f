"""Matmul on packed panels. The tiling is that of `gemm`."""

from typing import Any

import hidet_ops as ops
from hidet_core import Operator, Target, Task, Tensor, TensorNode, compute, input_like, reduce
from hidet_core.ir import Expr, Shape, broadcast_indices, cast, float32, provable, ravel, unravel, volume
from hidet_cpu_schedules.encoding import FLOAT32, Encoding
from hidet_cpu_schedules.gemm import Gemm, gemm_schedule
from hidet_cpu_schedules.microkernel import RegisterTile, register_tile
from hidet_cpu_schedules.packing import pack


class PackedMatmulTask(Task):
    def __init__(self, nodes: list[TensorNode], shape: Shape, tile: RegisterTile, encoding: Encoding) -> None:
        (a, b, *scales), group, wide = nodes, encoding.group, encoding.accumulator

        def element(*indices: Expr) -> Expr:
            *batch, i, j = indices
            left, right = broadcast_indices(batch, a.shape[:-2]), list(broadcast_indices(batch, b.shape[:-3]))

            def term(k: Expr) -> Any:
                return cast(a[*left, i, k], wide) * cast(encoding.element(b, right, k, j, tile.width), wide)

            def scaled(g: Expr) -> Any:
                scale = scales[0][(*left, i, g) if encoding.is_integer else (j // tile.width, g, j % tile.width)]
                return cast(reduce([group], lambda k: term(g * group + k), "sum"), float32) * scale

            return reduce([a.shape[-1] // group], scaled, "sum") if group else reduce([a.shape[-1]], term, "sum")

        attributes = {"tile": tile, "encoding": encoding}
        super().__init__("matmul", nodes, [compute("c", shape, element)], attributes=attributes)


class PackedMatmulOp(Operator):
    """`a @ b`, of `shape`, where `b` has been packed for `tile`. Scales come third, if the encoding has groups."""

    def __init__(self, *inputs: Tensor, shape: Shape, tile: RegisterTile, encoding: Encoding) -> None:
        task = PackedMatmulTask([input_like(x, "x") for x in inputs], shape, tile, encoding)
        super().__init__(inputs, {"shape": shape, **task.attrs}, task)


def packed_matmul(
    a: Tensor, b: Tensor, shape: Shape, target: Target, encoding: Encoding = FLOAT32, scales: Tensor | None = None
) -> Tensor:
    """`a @ b`, of `shape`, for a matrix `b`. `scales` are [groups, columns], or in an integer product [..., groups]."""
    tile = register_tile(target, b.shape[-1], encoding)
    rows, extra = a.astype(encoding.a), [] if scales is None else [scales]
    if not provable(b.shape[-2] % encoding.steps == 0):
        rows = ops.pad(rows, [0] * (2 * rows.ndim - 1) + [-b.shape[-2] % encoding.steps])
    if a.ndim == 1:
        rows = rows.unsqueeze(0)
    extra = [x.reshape([*rows.shape[:-1], x.shape[-1]]) if encoding.is_integer else pack(x, tile.width) for x in extra]
    matrices = shape if a.ndim > 1 else (*shape[:-1], 1, shape[-1])
    op = PackedMatmulOp(rows, pack(b, tile.width, encoding), *extra, shape=matrices, tile=tile, encoding=encoding)
    return op.outputs[0] if a.ndim > 1 else op.outputs[0].reshape(shape)


def _product(task: PackedMatmulTask) -> Gemm:
    (a, b, *scales), (c,), encoding = task.inputs, task.outputs, task.attrs["encoding"]
    # The innermost batch axes along which `b` does not change are just more rows.
    own = (1,) * (c.ndim + 1 - b.ndim) + b.shape[:-3]
    split = max((axis + 1 for axis, size in enumerate(own) if size != 1), default=0)
    batches, rows = c.shape[:split], c.shape[split:-1]

    def row_start(batch: Expr, row: Expr) -> Expr:
        *outer, i = *unravel(batch, batches), *unravel(row, rows)
        return ravel([*broadcast_indices(outer, a.shape[:-2]), i, 0], a.shape)

    def first_panel(batch: Expr) -> Expr:
        return ravel([*broadcast_indices(unravel(batch, batches), own[:split]), 0], [*own[:split], b.shape[-3]])

    return Gemm(
        tile=task.attrs["tile"],
        encoding=encoding,
        batches=volume(batches),
        rows=volume(rows),
        columns=c.shape[-1],
        depth=encoding.group // encoding.steps if scales else b.shape[-2],
        runs=range(0, b.shape[-2] * encoding.steps, encoding.group) if scales else (0,),
        a=a,
        b=b,
        c=c,
        scales=scales[0] if scales else None,
        row_start=row_start,
        first_panel=first_panel,
        place=lambda batch, row, column: (*unravel(batch, batches), *unravel(row, rows), column),
    )


SCHEDULE = gemm_schedule("packed_matmul", PackedMatmulTask, _product)
