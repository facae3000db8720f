"""The two ways of handing on a name that an import statement cannot express."""

import sys
from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from types import ModuleType


def publish(module: ModuleType, *names: str) -> None:
    """Let `module` be imported under other names too."""
    sys.modules.update(dict.fromkeys(names, module))


def lazy_names(package: str, names: Mapping[str, str]) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. Each of `names` is a "module" or "module:name", loaded on first use."""

    def find(name: str) -> object:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return resolve_name(names[name])

    return find, lambda: sorted({*vars(sys.modules[package]), *names})
