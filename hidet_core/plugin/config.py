"""Configuration files. Each key comes from the strongest file that sets it; `settings.py` gives the keys a meaning."""

import os
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs
from attrs import frozen

from hidet_core.errors import HidetValueError


@frozen
class Setting:
    """A value and where it was set, so that an error can say what to edit.

    A file in the working directory is not `trusted`, since that directory may be somebody else's.
    """

    value: Any
    origin: str
    trusted: bool = True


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


@cache
def config_files() -> list[tuple[Path, bool]]:
    """Each file that is read, weakest first, and whether it is trusted."""
    usual = (user_config_file(), True), (Path("pyproject.toml"), False), (Path("hidet.toml"), False)
    files = [(path.absolute(), trusted) for path, trusted in usual if os.path.isfile(path)]
    if named := os.environ.get("HIDET_CONFIG"):
        files.append((Path(os.path.abspath(os.path.expanduser(named))), True))
    return files


@cache
def file_settings() -> list[tuple[str, Setting]]:
    """What the files say, weakest first and not yet checked. They are read once, on first use."""
    return [
        (key, Setting(value, str(path), trusted))
        for path, trusted in config_files()
        for key, value in _flatten(_read(path))
    ]
