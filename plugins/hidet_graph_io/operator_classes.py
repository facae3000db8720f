"""Find an operator class by its saved name. This never imports anything, so a file cannot choose what runs."""

import sys
from collections import defaultdict
from collections.abc import Iterator

from hidet_core import HidetValueError, Hook, Operator, OperatorFunction, UnsupportedError, explain_absence, saved_name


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
        Hook.of(
            "register_operator", OperatorFunction
        ).records()  # a plugin may import its classes only inside this hook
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
            raise UnsupportedError(f"the operator {name} is not known; {explain_absence(plugin) or remedy}")
        return found[0]
