"""All that decides a build besides the graph: the code of the core and the plugins, the settings and the hardware."""

import hashlib
import os
import re
import sys
import time
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from hidet_core.build.backend import find_backend
from hidet_core.passes.context import PassContext
from hidet_core.plugin.option import get_num_threads, get_search_space
from hidet_core.plugin.registry import OPTIONS, registry
from hidet_core.tensor.device import DeviceLike, as_device

# The first prints as the passes run, and the second holds rules whose code may be anywhere.
_UNREPEATABLE = ("verbose", "quantize_patterns")
_IMPORTED_AT = time.time_ns()
_IMPORT = re.compile(rb"^[ \t]*(?:from|import) +([A-Za-z_]\w*)", re.MULTILINE)


def _files(name: str, is_plugin: bool) -> tuple[list[Path], bool]:
    """The files of a top-level module or package, and whether to follow their imports.

    One file stands for an installed library, since an upgrade writes them all anew.
    """
    if name in sys.stdlib_module_names or name == "__main__" or (spec := find_spec(name)) is None:
        return [], False
    first = [Path(spec.origin)] if spec.has_location and spec.origin else []
    folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
    if not is_plugin and any({"site-packages", "dist-packages"} & set(path.parts) for path in first + folders):
        return first, False
    found = [Path(parent, file) for folder in folders for parent, _, files in os.walk(folder) for file in files]
    return [path for path in found or first if "__pycache__" not in path.parts and path.is_file()], True


@cache
def _stamps(plugins: frozenset[str]) -> list[tuple[str, int, int]]:
    """The size and time of each file of these packages, and of whatever they import, however indirectly."""
    stamps, seen, pending = [], set(plugins), list(plugins)
    while pending:
        files, follow = _files(name := pending.pop(), name in plugins)
        stamps += [(str(path), (status := path.stat()).st_size, status.st_mtime_ns) for path in files]
        sources = [path.read_bytes() for path in files if follow and path.suffix == ".py"]
        pending += (new := {found.decode() for source in sources for found in _IMPORT.findall(source)} - seen)
        seen |= new
    return sorted(stamps)


def fingerprinted_packages() -> frozenset[str]:
    return frozenset({"hidet_core", *registry().packages().values()})


def is_repeatable() -> bool:
    """Whether a build may be skipped: no rule has been given by a direct call, and nobody watches the passes.

    Nor may a file be newer than this process, which would then keep the old code's build under the new code's key.
    """
    context, now = PassContext.current(), time.time_ns()
    if registry().is_altered or context.instruments or any(map(context.configs.get, _UNREPEATABLE)):
        return False
    return not any(_IMPORTED_AT < modified <= now for _, _, modified in _stamps(fingerprinted_packages()))


def build_fingerprint(device: DeviceLike = "cpu") -> str:
    """Text that changes with the hardware, the settings, and the code of the core and of every active plugin.

    It is new every time where a rule has been given by a direct call, the passes are being watched, or the code
    has changed on disk since it was imported.
    """
    if not is_repeatable():
        return os.urandom(32).hex()
    parts = [
        sorted(registry().packages().items()),
        _stamps(fingerprinted_packages()),
        find_backend(as_device(device).kind).target(None),
        sorted(PassContext.current().configs.items()),
        [(option.name, option.get()) for option in OPTIONS.records()],
        get_search_space() and (get_search_space(), get_num_threads()),
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()
