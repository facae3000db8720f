"""Fast CPU kernels, and the algorithm, layout and packing rules that lead to them. None knows an instruction set."""

# ruff: noqa: PLC0415 - entry modules are light

from hidet_core import GraphPass, Operator, ResolveRule, Schedule, hookimpl


@hookimpl
def register_pass() -> list[GraphPass]:
    from hidet_cpu_schedules.layout import CHANNELS_LAST
    from hidet_cpu_schedules.projections import MERGE_PROJECTIONS

    return [MERGE_PROJECTIONS, CHANNELS_LAST]


@hookimpl
def register_resolve_rule() -> list[tuple[type[Operator], ResolveRule]]:
    from hidet_cpu_schedules.attention import FuseAttention
    from hidet_cpu_schedules.conv_transpose import TransposedAsConv
    from hidet_cpu_schedules.matmul import PackMatmul
    from hidet_ops.attention import AttentionOp
    from hidet_ops.conv import ConvTransposeOp
    from hidet_ops.matmul import MatmulOp

    return [(AttentionOp, FuseAttention()), (ConvTransposeOp, TransposedAsConv()), (MatmulOp, PackMatmul())]


@hookimpl
def register_schedule() -> list[Schedule]:
    from hidet_cpu_schedules import attention, conv, depthwise, elementwise, matmul, pooling, rows, transpose
    from hidet_cpu_schedules.winograd import schedule as winograd

    specific = [each.SCHEDULE for each in (matmul, conv, winograd, depthwise, attention)]
    return [*specific, rows.SOFTMAX, rows.NORMALIZE, pooling.SCHEDULE, transpose.SCHEDULE, elementwise.SCHEDULE]
