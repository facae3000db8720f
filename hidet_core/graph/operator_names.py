"""The names under which operator classes are saved. Finding one by its name never imports anything.

A bundled class is "ops:AddOp", by its plugin, wherever in the plugin it is defined. Any other is "my.module.MyOp".
A class that has moved keeps its name by setting `saved_as`.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator

from hidet_core.errors import HidetValueError, UnsupportedError
from hidet_core.graph.operator import Operator
from hidet_core.plugin.registry import registry
from hidet_core.tensor.dispatch import OPERATORS


def saved_name(op_class: type[Operator]) -> str:
    """The name of an operator class in saved files. `OperatorClasses()[name]` finds the class again."""
    if "saved_as" in vars(op_class):
        return str(vars(op_class)["saved_as"])
    package = op_class.__module__.partition(".")[0]
    if package == "hidet_core":
        return f"core:{op_class.__qualname__}"
    plugin = registry().plugins.get(package.removeprefix("hidet_")) if package.startswith("hidet_") else None
    if plugin is not None and plugin.bundled:
        return f"{plugin.name}:{op_class.__qualname__}"
    return f"{op_class.__module__}.{op_class.__qualname__}"


def _descendants(base: type[Operator]) -> Iterator[type[Operator]]:
    for each in base.__subclasses__():
        yield each
        yield from _descendants(each)


def _is_current(op_class: type[Operator]) -> bool:
    """Whether its module still has it under its name, which one that has been defined again does not."""
    found: object = sys.modules.get(op_class.__module__)
    for part in op_class.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found is op_class


class OperatorClasses:
    """The operator classes that exist now, by saved name: the plugins' own, and whatever the program has imported."""

    def __init__(self) -> None:
        OPERATORS.records()  # a plugin may import its classes only inside this hook
        self._named: defaultdict[str, list[type[Operator]]] = defaultdict(list)
        for op_class in dict.fromkeys(_descendants(Operator)):
            self._named[saved_name(op_class)].append(op_class)

    def __getitem__(self, name: str) -> type[Operator]:
        found = self._named[name]
        if len(found) > 1:
            found = [each for each in found if _is_current(each)]
            if len(found) != 1:
                raise HidetValueError(f"several operator classes are named {name}; define it once, in a module")
        if not found:
            plugin, bundled, _ = name.partition(":")
            remedy = "it may be from a newer hidet-core" if bundled else "import its module or install its plugin first"
            raise UnsupportedError(f"the operator {name} is not known; {registry().explain_absence(plugin) or remedy}")
        return found[0]
