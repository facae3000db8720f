"""Settings from the environment and from TOML files. Each key comes from the strongest source that sets it."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import platformdirs
from attrs import frozen

from hidet_core.errors import HidetValueError, suggest

MAX_THREADS = 1024


@frozen
class Setting:
    """A value and where it was set, so that an error can say what to edit."""

    value: Any
    origin: str


def _path(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("a path")
    return os.path.abspath(os.path.expanduser(value))


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("a command")
    return value


def _executor(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("a name such as 'local' or 'dask'")
    return value


def _address(value: object) -> str | None:
    if value is not None and not (isinstance(value, str) and value.strip()):
        raise ValueError("an address such as 'tcp://10.0.0.1:8786'")
    return value


def _size(value: object) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])I?)?B?", str(value).strip().upper())):
        raise ValueError("a number of bytes, or a size such as '500M' or '2G'")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def _arch(value: object) -> str | None:
    if value is not None and not (isinstance(value, str) and re.fullmatch(r"sm_\d+", value)):
        raise ValueError("a name such as 'sm_80'")
    return value


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def _threads(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= MAX_THREADS:
        raise ValueError(f"a whole number from 1 to {MAX_THREADS}")
    return int(value)


def _space(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Real) or value not in (0, 1, 2):
        raise ValueError("0, 1 or 2")
    return int(float(value))


def _budget(value: object) -> float | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not float(value) > 0):
        raise ValueError("a positive number of seconds")
    return None if value is None or math.isinf(value) else float(value)


def _names(value: object) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        raise ValueError("a list of plugin names")
    return tuple(value)


_KEYS: dict[str, Callable[[object], object]] = {
    "cache_dir": _path,
    "cache_limit": _size,
    "cc": _text,
    "cuda.arch": _arch,
    "executor": _executor,
    "num_threads": _threads,
    "parallel_build": _flag,
    "scheduler": _address,
    "search_space": _space,
    "tuning_budget": _budget,
    "plugins.disable": _names,
    "plugins.require": _names,
}

_ENVIRONMENT: dict[str, tuple[str, Callable[[str], object]]] = {
    "HIDET_CACHE_DIR": ("cache_dir", str),
    "HIDET_CACHE_LIMIT": ("cache_limit", str),
    "CC": ("cc", str),
    "HIDET_EXECUTOR": ("executor", str),
    "HIDET_SCHEDULER": ("scheduler", str),
    "HIDET_NUM_THREADS": ("num_threads", lambda text: int(text) if text.strip().isdecimal() else text),
    "HIDET_DISABLE_PLUGINS": ("plugins.disable", lambda text: text.replace(",", " ").split()),
}

# Whoever wrote the working directory must not choose what runs: the cache holds libraries that get loaded,
# and a cluster is sent the weights and answers with objects that get unpickled.
_CHOOSES_CODE = {"cc": "CC", "cache_dir": "HIDET_CACHE_DIR", "scheduler": "HIDET_SCHEDULER"}


def checked(key: str, value: object, origin: str) -> Setting:
    """`value` as a setting for `key`, or an error that names `origin`."""
    if key == "plugins.enable":
        raise HidetValueError(f"{origin}: there is no {key!r}, as every installed plugin is on unless it is disabled")
    if key not in _KEYS:
        raise HidetValueError(f"{origin}: unknown setting {key!r}; {suggest(key, _KEYS)}")
    try:
        return Setting(_KEYS[key](value), origin)
    except ValueError as expected:
        raise HidetValueError(f"{origin}: {key} must be {expected}, not {value!r}") from None


def user_config_file() -> Path:
    return platformdirs.user_config_path("hidet") / "hidet.toml"


def _read(path: Path) -> dict[str, Any]:
    import tomllib  # noqa: PLC0415 - slow to load, and most processes have no file to read

    try:
        text = path.read_text(encoding="utf-8-sig")
        # A broken pyproject.toml that says nothing to us is somebody else's concern.
        document = tomllib.loads(text) if path.name != "pyproject.toml" or "hidet" in text else {}
    except (OSError, ValueError) as error:
        raise HidetValueError(f"cannot read the configuration in {path}: {error}") from None
    if path.name != "pyproject.toml":
        return document
    tools = document.get("tool")
    table = tools.get("hidet", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise HidetValueError(f"{path}: tool.hidet must be a table, not {table!r}")
    return table


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _from_file(path: Path, *, trusted: bool) -> dict[str, Setting]:
    settings = {}
    for key, value in _flatten(_read(path)):
        if key in _CHOOSES_CODE and not trusted:
            raise HidetValueError(
                f"{path}: a file in the working directory may not set {key!r}, which decides what native code runs; "
                f"set {_CHOOSES_CODE[key]}, or move the line to {user_config_file()}"
            )
        if key == "cache_dir" and isinstance(value, str) and value:
            value = path.parent / os.path.expanduser(value)
        settings[key] = checked(key, value, str(path))
    return settings


@cache
def configuration() -> Mapping[str, Setting]:
    """Everything that is set outside the program. It is read once, on first use."""
    settings: dict[str, Setting] = {}
    for path, trusted in (user_config_file(), True), (Path("pyproject.toml"), False), (Path("hidet.toml"), False):
        if os.path.isfile(path):
            settings |= _from_file(path.absolute(), trusted=trusted)
    if named := os.environ.get("HIDET_CONFIG"):
        settings |= _from_file(Path(os.path.abspath(os.path.expanduser(named))), trusted=True)
    for variable, (key, parse) in _ENVIRONMENT.items():
        text = os.environ.get(variable)
        # An empty list of disabled plugins is a choice: it turns on whatever a file turned off.
        if text is not None and (text.strip() or key == "plugins.disable"):
            settings[key] = checked(key, parse(text), variable)
    return settings
