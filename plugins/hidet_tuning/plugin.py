"""The entry point `tuning`. The tuner itself is imported only when a build asks for it."""

from collections.abc import Sequence

from hidet_core import Command, Tuner, TuningRequest, hookimpl, hookspec
from hidet_core.runtime import Variant
from hidet_tuning.executors import Executor


@hookspec
def register_executor() -> list[Executor]:  # type: ignore[empty-body]
    """`Executor` records: places other than this machine where candidates are compiled and measured."""


def _tune(request: TuningRequest) -> Sequence[Variant]:
    from hidet_tuning.search import tune_all  # noqa: PLC0415 - entry modules are light

    return tune_all(request)


@hookimpl
def register_tuner() -> list[Tuner]:
    return [Tuner("kernel search", _tune)]


@hookimpl
def register_command() -> list[Command]:
    from hidet_tuning.command import TUNING  # noqa: PLC0415 - entry modules are light

    return [TUNING]
