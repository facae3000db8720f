"""The autotuner."""

from hidet_tuning.executors import Executor, Workers

__all__ = ["Executor", "Workers"]
