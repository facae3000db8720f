"""Where the tuner's work is done: the record of the `register_executor` hook."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from attrs import frozen

from hidet_core import Binary, Device, Hook, KernelCode, Target
from hidet_tuning.trial import Result, Trial


class WorkerPool(ABC):
    """Machines that compile and measure for one target, each by means of a `hidet_tuning.worker.LocalWorker`.

    `processor` is the model on which all of them measure, and `width` is the number of their devices. So many threads
    may call at once. A call raises `ConnectionError` if it cannot be completed because workers were lost.
    """

    processor: str
    width: int = 1

    @abstractmethod
    def compile(self, kernels: Sequence[KernelCode]) -> Binary | str:
        """The compiled kernels, or the compiler's error message."""

    @abstractmethod
    def measure(self, trial: Trial) -> Result:
        """The result of a trial, whose `files` are on the machine that runs the build."""


@frozen
class Executor:
    """`connect(scheduler, target, device, processor)` is a context manager that gives a `WorkerPool`.

    `scheduler` is the option of that name. `processor` is the model to measure on, or None for any that suits `target`.
    """

    name: str
    connect: Callable[[str | None, Target, Device, str | None], AbstractContextManager[WorkerPool]]
    priority: int = 0


EXECUTORS = Hook.of("register_executor", Executor)
