"""All that decides a build besides the graph, for frontends that keep whole builds in the cache."""

import hashlib
import os
import time
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from pkgutil import iter_modules

from hidet_core.build.backend import find_backend
from hidet_core.passes.context import PassContext
from hidet_core.plugin.option import get_num_threads, get_search_space, get_tuning_budget
from hidet_core.plugin.registry import OPTIONS, registry
from hidet_core.tensor.device import DeviceLike, as_device

# The first prints as the passes run, and the second holds rules whose code may be anywhere.
_UNREPEATABLE = ("verbose", "quantize_patterns")
_IMPORTED_AT = time.time_ns()


@cache
def _stamps(package: str) -> list[tuple[str, int, int]]:
    """The size and time of each of a package's files; or of a lone module, and of those beside it."""
    spec = find_spec(package)
    assert spec is not None
    roots = spec.submodule_search_locations
    lone = Path(spec.origin or "")
    files = [path for root in roots for path in Path(root).rglob("*")] if roots else {lone, *lone.parent.glob("*.py")}
    kept = sorted(path for path in files if path.suffix != ".pyc" and path.is_file())
    return [(str(path), (status := path.stat()).st_size, status.st_mtime_ns) for path in kept]


@cache
def _own_packages() -> set[str]:
    """Those that plugins build on, and that have no entry point, are among them."""
    return {"hidet_core", *(module.name for module in iter_modules() if module.name.startswith("hidet_"))}


def _code_stamps() -> list[tuple[str, int, int]]:
    return [
        stamp for package in sorted({*registry().packages().values(), *_own_packages()}) for stamp in _stamps(package)
    ]


def is_repeatable() -> bool:
    """Whether a build may be skipped: no rule has been given by a direct call, and nobody watches the passes.

    Nor may a file be newer than this process, which would then keep the old code's build under the new code's key.
    """
    context, now = PassContext.current(), time.time_ns()
    if registry().is_altered or context.instruments or any(map(context.configs.get, _UNREPEATABLE)):
        return False
    return not any(_IMPORTED_AT < modified <= now for _, _, modified in _code_stamps())


def build_fingerprint(device: DeviceLike = "cpu") -> str:
    """Text that changes with the hardware, the settings, and the code of the core and of every active plugin.

    It is new every time where a rule has been given by a direct call, the passes are being watched, or the code
    has changed on disk since it was imported.
    """
    if not is_repeatable():
        return os.urandom(32).hex()
    parts = [
        sorted(registry().packages().items()),
        _code_stamps(),
        find_backend(as_device(device).kind).target(None),
        sorted(PassContext.current().configs.items()),
        [(option.name, option.get()) for option in OPTIONS.records()],
        get_search_space() and (get_search_space(), get_tuning_budget(), get_num_threads()),
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()
