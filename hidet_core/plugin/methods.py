"""The record of the `register_method` hook."""

from collections.abc import Callable
from typing import Any

from attrs import frozen

from hidet_core.plugin.registry import Hook


@frozen
class Method:
    """The `function` behind a method that the core declares and a plugin provides, such as "FlowGraph.save"."""

    name: str
    function: Callable[..., Any]


METHODS = Hook.of("register_method", Method)


def provided(name: str) -> Callable[..., Any]:
    return METHODS.find("provides", name).record.function
