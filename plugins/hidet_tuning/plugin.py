"""The entry point `tuning`. The tuner itself is imported only when a build asks for it."""

from typing import Any

from hidet_core import Command, HostFunction, Option, Tuner, TuningRequest, hookimpl, hookspec
from hidet_core.runtime import Dispatcher, Variant
from hidet_tuning import command
from hidet_tuning.executors import Executor
from hidet_tuning.options import BUDGET, EXECUTOR, SCHEDULER
from hidet_tuning.selection import select_online


def _tune(request: TuningRequest) -> list[Variant]:
    from hidet_tuning.tuner import tune  # noqa: PLC0415 - entry modules are light

    return tune(request)


@hookspec
@hookimpl
def register_executor() -> list[Executor]:
    """`Executor` records: where the tuner's candidates are compiled and measured."""
    from hidet_tuning.worker import connect  # noqa: PLC0415 - entry modules are light

    return [Executor("local", connect)]


@hookimpl
def register_option() -> list[Option[Any]]:
    return [BUDGET, EXECUTOR, SCHEDULER]


@hookimpl
def register_tuner() -> list[Tuner]:
    return [Tuner("kernel search", _tune)]


@hookimpl
def register_dispatcher() -> list[Dispatcher]:
    return [Dispatcher("benchmark", select_online)]


@hookimpl
def register_host_function() -> list[HostFunction]:
    """`tracing.py` inserts calls of it into a copy of a plan."""
    return [HostFunction("tuning.trace", lambda inputs, outputs, note: note(*inputs[0].shape[1:]))]


@hookimpl
def register_command() -> list[Command]:
    summary = "export the tuning records, or merge those of other machines"
    return [Command("tuning", summary, command.configure, command.run)]
