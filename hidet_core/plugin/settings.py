"""The record of the `register_option` hook, and the core's own options."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Generic, TypeVar

from attrs import field, frozen

from hidet_core.errors import HidetValueError
from hidet_core.plugin.config import Setting, file_settings, user_config_file

T = TypeVar("T")

MAX_THREADS = 1024

_process: dict[str, Setting] = {}
scoped: ContextVar[dict[str, Setting] | None] = ContextVar("hidet_options", default=None)


@frozen(eq=False)
class Option(Generic[T]):
    """A setting. The strongest source wins: `hidet.option`, the environment variable `env`, the files, the `default`.

    `name` is its key in a file: "my_rules.threshold" is `threshold` under `[my_rules]`, and gives the functions
    `hidet.option.my_rules.threshold(value)` and `.get_threshold()`. `argument` names the first one's parameter.

    `parse` returns the value to keep, or raises `ValueError("what it expects")`. Without it, a value must have the
    default's type. A file in the working directory may not set an option that `chooses_code`.
    """

    name: str
    default: T
    help: str = ""
    parse: Callable[[Any], T] | None = field(default=None, kw_only=True)
    env: str | None = field(default=None, kw_only=True)
    chooses_code: bool = field(default=False, kw_only=True)
    argument: str = field(default="value", kw_only=True)

    def get(self) -> T:
        """The value in force in this thread or task."""
        setting = self.setting()
        return self.default if setting is None else setting.value

    def set(self, value: object) -> None:
        """Change it for the process or, inside `option.context()`, for that block."""
        origin = f"hidet.option.{self.name}"
        setting = Setting(self.checked(value, origin), origin)
        if (scope := scoped.get()) is None:
            _process[self.name] = setting
        else:
            scoped.set(scope | {self.name: setting})

    def setting(self) -> Setting | None:
        """The `value` in force and its `origin`, or None if nothing sets it."""
        return (scoped.get() or {}).get(self.name) or _process.get(self.name) or configured(self)

    def checked(self, value: object, origin: str) -> T:
        """`value` as this option keeps it, or an error that names `origin`."""
        try:
            return self.parse(value) if self.parse else _like(self.default, value)
        except ValueError as expected:
            raise HidetValueError(f"{origin}: {self.name} must be {expected}, not {value!r}") from None


def _like(default: T, value: Any) -> T:
    kind: Any = type(default)
    if type(value) is not kind and (kind, type(value)) not in ((float, int), (tuple, list)):
        names = {bool: "true or false", int: "a whole number", float: "a number", str: "text", tuple: "a list"}
        raise ValueError(names.get(kind, f"a {kind.__name__}"))
    converted: T = kind(value)
    return converted


def _from_environment(option: Option[Any]) -> Setting | None:
    if option.env is None or (text := os.environ.get(option.env)) is None:
        return None
    value: object = text
    if isinstance(option.default, tuple):  # an empty list is a choice too: it undoes that of a file
        value = text.replace(",", " ").split()
    elif not text.strip():
        return None
    elif isinstance(option.default, int | float):
        with suppress(ValueError):
            value = json.loads(text)
    return Setting(option.checked(value, option.env), option.env)


def _from_file(option: Option[Any], setting: Setting) -> Setting:
    value, path = setting.value, setting.origin
    if option.chooses_code and not setting.trusted:
        raise HidetValueError(
            f"{path}: a file in the working directory may not set {option.name!r}, which decides what native code "
            f"runs; {f'set {option.env}, or ' if option.env else ''}move the line to {user_config_file()}"
        )
    if option is CACHE_DIR and isinstance(value, str) and value:
        value = Path(path).parent / os.path.expanduser(value)
    return Setting(option.checked(value, path), path)


@cache
def configured(option: Option[Any]) -> Setting | None:
    """What is set outside the program. It is read once, on first use."""
    in_files = [_from_file(option, setting) for key, setting in file_settings() if key == option.name]
    return _from_environment(option) or (in_files[-1] if in_files else None)


def _path(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("a path")
    return os.path.abspath(os.path.expanduser(value))


def _size(value: object) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])I?)?B?", str(value).strip().upper())):
        raise ValueError("a number of bytes, or a size such as '500M' or '2G'")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def _threads(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= MAX_THREADS:
        raise ValueError(f"a whole number from 1 to {MAX_THREADS}")
    return int(value)


def _space(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Real) or value not in (0, 1, 2):
        raise ValueError("0, 1 or 2")
    return int(float(value))


def _names(value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
        raise ValueError("a list of plugin names")
    return tuple(value)


# The cache holds libraries that get loaded, so its place decides what code runs.
CACHE_DIR = Option("cache_dir", "", "The cache's folder", parse=_path, env="HIDET_CACHE_DIR", chooses_code=True)
CACHE_LIMIT = Option("cache_limit", 2 << 30, "The cache's size cap", parse=_size, env="HIDET_CACHE_LIMIT")
NUM_THREADS = Option("num_threads", 0, "Threads for each new graph", parse=_threads, env="HIDET_NUM_THREADS")
PARALLEL_BUILD = Option("parallel_build", True, "Whether several compiler processes may run at once")
SEARCH_SPACE = Option("search_space", 0, "How hard a build searches for schedules", parse=_space)
DISABLED = Option[tuple[str, ...]](
    "plugins.disable", (), "Plugins that are not loaded", parse=_names, env="HIDET_DISABLE_PLUGINS"
)
REQUIRED = Option[tuple[str, ...]]("plugins.require", (), "Plugins whose absence or failure is an error", parse=_names)

CORE_OPTIONS: list[Option[Any]] = [
    CACHE_DIR,
    CACHE_LIMIT,
    NUM_THREADS,
    PARALLEL_BUILD,
    SEARCH_SPACE,
    DISABLED,
    REQUIRED,
]
