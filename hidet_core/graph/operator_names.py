"""The names under which operator classes are saved.

A bundled class is "ops:AddOp", by its plugin, wherever in the plugin it is defined. Any other is "my.module.MyOp".
A class that has moved keeps its name by setting `saved_as`.
"""

from hidet_core.graph.operator import Operator
from hidet_core.plugin.registry import registry


def saved_name(op_class: type[Operator]) -> str:
    """The name of an operator class in saved files."""
    if "saved_as" in vars(op_class):
        return str(vars(op_class)["saved_as"])
    package = op_class.__module__.partition(".")[0]
    if package == "hidet_core":
        return f"core:{op_class.__qualname__}"
    plugin = registry().plugins.get(package.removeprefix("hidet_")) if package.startswith("hidet_") else None
    if plugin is not None and plugin.bundled:
        return f"{plugin.name}:{op_class.__qualname__}"
    return f"{op_class.__module__}.{op_class.__qualname__}"
