"""A GEMM with quantised weights. Their values stay int8 in memory, and are widened as they are read.

a scale for each column      the values are exact in any float type; the sums leave in float32, and are then scaled
a scale for each group       each value is scaled as it is read
"""

from typing import Any

import hidet_ops as ops
from hidet_core import Operator, PassContext, ResolveRule, Tensor, compute, input_like, reduce
from hidet_core.ir import Expr, cast, float32, unravel, volume
from hidet_cuda_schedules.gemm import Gemm, GemmTask, Settings, is_tiled
from hidet_cuda_schedules.prologues import is_free
from hidet_ops.quant import QuantizedMatmulOp


class WeightOnlyMatmulOp(Operator):
    """`a` times `quantized` of [N, K], in float32. The `scales`, if there are any, are [N, groups]."""

    def __init__(
        self, a: Tensor, quantized: Tensor, *scales: Tensor, settings: Settings, free: tuple[int, ...]
    ) -> None:
        left, right, *steps = map(input_like, (a, quantized, *scales), ("a", "quantized", "scales"))
        rows, (columns, k_size) = a.shape[:-1], quantized.shape

        def weight(column: Any, k: Any) -> Any:
            value = right[column, k]
            return cast(value, float32) * steps[0][column, k // (k_size // steps[0].shape[1])] if steps else value

        def element(*i: Expr) -> Expr:
            return reduce([k_size], lambda k: cast(left[*i[:-1], k], float32) * cast(weight(i[-1], k), float32), "sum")

        c, attributes = compute("c", [*rows, columns], element), {"settings": settings, "free": free}
        task = GemmTask("quantized_matmul", [left, right, *steps], [c], attributes=attributes)
        task.gemm = Gemm(
            batches=1,
            rows=volume(rows),
            columns=columns,
            k_size=k_size,
            a=lambda batch, row, k: left[*unravel(row, rows), k],
            b=lambda batch, column, k: weight(column, k),
            transposed=True,
            c=c,
            place=lambda batch, row, column: (*unravel(row, rows), column),
            dtype=a.dtype,
            b_stored=quantized.dtype,
        )
        super().__init__([a, quantized, *scales], attributes, task)


class KeepWeightsQuantized(ResolveRule):
    phase = "algorithm"
    backend = "cuda"

    def resolve(self, op: Operator) -> list[Tensor] | None:
        a, quantized, scales = op.inputs
        if not is_tiled(op) or 0 in (a.size, quantized.size):
            return None
        grouped = scales.shape[0] != 1
        weights = [x.transpose(0, 1) for x in ([quantized, scales] if grouped else [quantized])]
        settings = Settings.of(a.dtype, PassContext.current().configs)
        (sums,) = WeightOnlyMatmulOp(a, *weights, settings=settings, free=(0,) if is_free(a) else ()).outputs
        return [(sums if grouped else sums * ops.squeeze(scales, 0)).astype(a.dtype)]


RULE = QuantizedMatmulOp, KeepWeightsQuantized()
