"""How `a + b` and `Tensor`'s methods reach operators, which the core does not have."""

from collections.abc import Callable
from typing import Any

from attrs import frozen

from hidet_core.errors import PluginError
from hidet_core.plugin.registry import Hook, registry


@frozen
class OperatorFunction:
    """An operator's function under its public `name`, and the class of its nodes where it has just one."""

    name: str
    function: Callable[..., Any]
    op_class: type | None = None
    priority: int = 0


OPERATORS = Hook.of("register_operator", OperatorFunction)


def find_operator(name: str) -> OperatorFunction:
    for record in OPERATORS.records():
        if record.name == name:
            return record
    reason = registry().explain_absence("ops") or "no installed plugin registers it"
    raise PluginError(f"there is no operator {name!r}: {reason}")
