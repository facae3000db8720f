"""Fast CPU kernels, and the layout and packing rules that lead to them. None knows an instruction set by name."""

# ruff: noqa: PLC0415 - entry modules are light

from hidet_core import GraphPass, Operator, ResolveRule, Schedule, hookimpl


@hookimpl
def register_pass() -> list[GraphPass]:
    from hidet_cpu_schedules.layout import CHANNELS_LAST

    return [CHANNELS_LAST]


@hookimpl
def register_resolve_rule() -> list[tuple[type[Operator], ResolveRule]]:
    from hidet_cpu_schedules.matmul import PackMatmul
    from hidet_ops.matmul import MatmulOp

    return [(MatmulOp, PackMatmul())]


@hookimpl
def register_schedule() -> list[Schedule]:
    from hidet_cpu_schedules import conv, elementwise, matmul, pooling, rows

    return [matmul.SCHEDULE, conv.SCHEDULE, rows.SOFTMAX, rows.NORMALIZE, pooling.SCHEDULE, elementwise.SCHEDULE]
