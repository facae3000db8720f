"""Dask distributed as the tuner's executor. Dask itself is loaded only when a build asks for it."""

from contextlib import AbstractContextManager

from hidet_core import Device, HidetValueError, PluginError, Target, hookimpl
from hidet_tuning import Executor, WorkerPool

__all__: list[str] = []


def _connect(
    scheduler: str | None, target: Target, device: Device, processor: str | None
) -> AbstractContextManager[WorkerPool]:
    if scheduler is None:
        raise HidetValueError(
            "the executor 'dask' needs the address of a scheduler: pass --scheduler, set HIDET_SCHEDULER, "
            "or call hidet.option.scheduler"
        )
    try:
        from hidet_dask.cluster import connect  # noqa: PLC0415 - entry modules are light
    except ImportError as error:
        raise PluginError(f"the executor 'dask' cannot load Dask ({error}); pip install distributed") from error
    return connect(scheduler, target, device, processor)


@hookimpl(optionalhook=True)
def register_executor() -> list[Executor]:
    return [Executor("dask", _connect)]
