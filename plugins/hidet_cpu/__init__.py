"""The CPU back end: C generation, the toolchain, threads, and a generic schedule that runs any task."""

from hidet_core import Backend, Schedule, hookimpl


@hookimpl
def register_backend() -> list[Backend]:
    from hidet_cpu.backend import CpuBackend  # noqa: PLC0415 - entry modules are light

    return [CpuBackend()]


@hookimpl
def register_schedule() -> list[Schedule]:
    from hidet_cpu.generic import GENERIC  # noqa: PLC0415 - entry modules are light

    return [GENERIC]
