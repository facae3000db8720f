"""Where the tuner's work is done: the record of the `register_executor` hook, and the one for this machine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from attrs import frozen

from hidet_core.errors import HidetValueError, UnsupportedError, suggest
from hidet_core.plugin.option import LOCAL
from hidet_core.plugin.registry import Hook, registry

T = TypeVar("T")


class Workers(ABC):
    """Python processes that have hidet-core, and need share no files with this one. Several threads call at once."""

    @abstractmethod
    def names(self) -> Sequence[str]:
        """Those that there are now."""

    @abstractmethod
    def call(self, name: str, function: Callable[[], T]) -> T:
        """What `function`, which can be pickled, returns or raises in that worker. `ConnectionError` if it is lost."""


@frozen
class Executor:
    """`connect(scheduler)` gives the workers for the length of a block. `scheduler` is that option, or None."""

    name: str
    connect: Callable[[str | None], AbstractContextManager[Workers]]
    priority: int = 0


EXECUTORS = Hook.of("register_executor", Executor)


def find_executor(name: str) -> Executor:
    executors = [*EXECUTORS.records(), Executor(LOCAL, _connect)]
    for executor in executors:
        if executor.name == name:
            return executor
    known = suggest(name, (executor.name for executor in executors))
    remedy = registry().explain_absence(name) or f"pip install its plugin (of the installed ones, {known})"
    raise UnsupportedError(f"no enabled plugin has the executor {name!r}; {remedy}")


class _ThisProcess(Workers):
    """Like any worker, it leaves compiling and candidates to processes that it starts."""

    def names(self) -> Sequence[str]:
        return ["this machine"]

    def call(self, name: str, function: Callable[[], T]) -> T:
        return function()


def _connect(scheduler: str | None) -> AbstractContextManager[Workers]:
    if scheduler is not None:
        raise HidetValueError(f"the executor {LOCAL!r} has no use for the scheduler {scheduler}; name one that has")
    return nullcontext(_ThisProcess())
