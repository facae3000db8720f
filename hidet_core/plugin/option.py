"""Options set by the program. They override the environment and configuration files.

Outside `context()` a change is process-wide and every thread sees it; inside, it is local to that block.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import platformdirs

from hidet_core.plugin.config import Setting, checked, configuration
from hidet_core.plugin.cores import usable_cores

__all__ = [
    "cache_dir",
    "cache_limit",
    "context",
    "cuda",
    "executor",
    "get_cache_dir",
    "get_cache_limit",
    "get_cc",
    "get_executor",
    "get_num_threads",
    "get_parallel_build",
    "get_scheduler",
    "get_search_space",
    "get_tuning_budget",
    "num_threads",
    "parallel_build",
    "scheduler",
    "search_space",
    "tuning_budget",
]

LOCAL = "local"

_process: dict[str, Setting] = {}
_scoped: ContextVar[dict[str, Setting] | None] = ContextVar("hidet_options", default=None)
_default_threads = cache(usable_cores)


def _set(key: str, value: object) -> None:
    setting = checked(key, value, f"hidet.option.{key}")
    if (scope := _scoped.get()) is None:
        _process[key] = setting
    else:
        _scoped.set(scope | {key: setting})


def _get(key: str, default: object = None) -> Any:
    setting = (_scoped.get() or {}).get(key) or _process.get(key) or configuration().get(key)
    return default if setting is None else setting.value


@contextmanager
def context() -> Iterator[None]:
    """Undo, at the end of the block, every option set inside it."""
    token = _scoped.set(_scoped.get() or {})
    try:
        yield
    finally:
        _scoped.reset(token)


def cache_dir(path: str | os.PathLike[str]) -> None:
    """Keep compiled kernels under `path`."""
    _set("cache_dir", path)


def get_cache_dir() -> str:
    """Where compiled kernels are kept: the user's cache directory, unless set."""
    return str(_get("cache_dir") or platformdirs.user_cache_dir("hidet-core"))


def cache_limit(size: int | str) -> None:
    """Keep the cache within `size`: bytes, or text such as "500M". The least recently used entries go first."""
    _set("cache_limit", size)


def get_cache_limit() -> int:
    """The cache's size cap in bytes: 2 GiB, unless set."""
    return int(_get("cache_limit", 2 << 30))


def search_space(level: int) -> None:
    """Choose how hard `compile` searches for schedules: 0 takes the default ones, 1 is a small search, 2 a large."""
    _set("search_space", level)


def get_search_space() -> int:
    return int(_get("search_space", 0))


def tuning_budget(seconds: float | None) -> None:
    """Limit a build's search to about this long, spent on the heaviest kernels first. None sets no limit."""
    _set("tuning_budget", seconds)


def get_tuning_budget() -> float | None:
    seconds: float | None = _get("tuning_budget")
    return seconds


def executor(name: str) -> None:
    """Have the tuner's candidates compiled and measured by this executor: "local", or a plugin's, such as "dask"."""
    _set("executor", name)


def get_executor() -> str:
    return str(_get("executor", LOCAL))


def scheduler(address: str | None) -> None:
    """Tell the executor where its cluster is, as in "tcp://10.0.0.1:8786"."""
    _set("scheduler", address)


def get_scheduler() -> str | None:
    address: str | None = _get("scheduler")
    return address


def num_threads(n: int) -> None:
    """Run the graphs built from now on with `n` threads."""
    _set("num_threads", n)


def get_num_threads() -> int:
    """The threads for a new graph: unless set, the cores that affinity and the cgroup quota allow."""
    return int(_get("num_threads") or _default_threads())


def parallel_build(flag: bool = True) -> None:
    """Allow or forbid several compiler processes at once."""
    _set("parallel_build", flag)


def get_parallel_build() -> bool:
    return bool(_get("parallel_build", True))


class cuda:
    """The options of the CUDA back end."""

    @staticmethod
    def arch(name: str | None = None) -> None:
        """Build for the architecture `name`, such as "sm_80", unless `compile` names one. None is this machine's."""
        _set("cuda.arch", name)

    @staticmethod
    def get_arch() -> str | None:
        name: str | None = _get("cuda.arch")
        return name


def get_cc() -> str | None:
    """The C compiler's command from `CC` or the user's configuration, or None to look for one."""
    command: str | None = _get("cc")
    return command
