"""A product with quantised weights, as a `Product`. The levels stay int8 in memory, and are widened as they are read.

a scale for each column      the levels are exact in any float type; the sums leave in float32, and are then scaled
a scale for each group       each level is scaled as it is read
"""

from typing import Any

import hidet_ops as ops
from hidet_core import Operator, PassContext, ResolveRule, Tensor, compute, input_like, reduce
from hidet_core.ir import Expr, cast, float32, unravel, volume
from hidet_cuda_schedules.operands import is_free
from hidet_cuda_schedules.product import Product, ProductTask, Settings, is_tiled
from hidet_ops.quant import QuantizedMatmulOp


class LevelsMatmulOp(Operator):
    """`a` times `levels` of [columns, depth], in float32. The `scales`, if there are any, are [columns, groups]."""

    def __init__(self, a: Tensor, levels: Tensor, *scales: Tensor, settings: Settings, free: tuple[int, ...]) -> None:
        left, right, steps = input_like(a, "a"), input_like(levels, "levels"), [input_like(x, "scales") for x in scales]
        rows, (columns, depth) = a.shape[:-1], levels.shape

        def weight(column: Any, k: Any) -> Any:
            level = right[column, k]
            return cast(level, float32) * steps[0][column, k // (depth // steps[0].shape[1])] if steps else level

        def element(*i: Expr) -> Expr:
            return reduce([depth], lambda k: cast(left[*i[:-1], k], float32) * cast(weight(i[-1], k), float32), "sum")

        c, attributes = compute("c", [*rows, columns], element), {"settings": settings, "free": free}
        task = ProductTask("quantized_matmul", [left, right, *steps], [c], attributes=attributes)
        task.product = Product(
            batches=1,
            rows=volume(rows),
            columns=columns,
            depth=depth,
            a=lambda batch, row, k: left[*unravel(row, rows), k],
            b=lambda batch, column, k: weight(column, k),
            transposed=True,
            c=c,
            place=lambda batch, row, column: (*unravel(row, rows), column),
            dtype=a.dtype,
            b_stored=levels.dtype,
        )
        super().__init__([a, levels, *scales], attributes, task)


class KeepLevelsNarrow(ResolveRule):
    phase = "algorithm"
    backend = "cuda"

    def resolve(self, op: Operator) -> list[Tensor] | None:
        a, levels, scales = op.inputs
        if not is_tiled(op) or 0 in (a.size, levels.size):
            return None
        grouped = scales.shape[0] != 1
        weights = [x.transpose(0, 1) for x in ([levels, scales] if grouped else [levels])]
        settings = Settings.of(a.dtype, PassContext.current().configs)
        (sums,) = LevelsMatmulOp(a, *weights, settings=settings, free=(0,) if is_free(a) else ()).outputs
        return [(sums if grouped else sums * ops.squeeze(scales, 0)).astype(a.dtype)]


RULE = QuantizedMatmulOp, KeepLevelsNarrow()
