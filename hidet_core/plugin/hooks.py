"""The hooks. Each is called once and returns a list of records; docs/plugins.md has an example of each.

The records belong to higher layers of the core, so they are named in the docstrings and not in the annotations.
A plugin adds a hook of its own by defining a `@hookspec` function in its entry module.
"""

# mypy: disable-error-code="empty-body"

from typing import Any

import pluggy

GROUP = "hidet"

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@hookspec
def register_option() -> list[Any]:
    """`Option` records: the plugin's settings. This hook is called as the plugin loads, so it should import little."""


@hookspec
def register_operator() -> list[Any]:
    """`OperatorFunction` records: the functions behind `a + b` and the methods of `Tensor`."""


@hookspec
def register_frontend() -> list[Any]:
    """`Frontend` records: the kinds of model that `compile` accepts."""


@hookspec
def register_rewrite_rule() -> list[Any]:
    """`SubgraphRewriteRule` instances."""


@hookspec
def register_resolve_rule() -> list[Any]:
    """(`Operator` subclass, `ResolveRule` instance) pairs."""


@hookspec
def register_pass() -> list[Any]:
    """`GraphPass` records: transformations of a whole graph."""


@hookspec
def register_schedule() -> list[Any]:
    """`Schedule` records: faster ways to run a task on one back end."""


@hookspec
def register_backend() -> list[Any]:
    """`Backend` instances: a device's memory, code generation and launching."""


@hookspec
def register_partitioner() -> list[Any]:
    """`Partitioner` records: what hands parts of a graph to the `libraries` that `compile` names."""


@hookspec
def register_host_function() -> list[Any]:
    """`HostFunction` records: Python functions that a built graph may call between its kernels."""


@hookspec
def register_tuner() -> list[Any]:
    """`Tuner` records: what builds a graph when the search space is 1 or 2."""


@hookspec
def register_dispatcher() -> list[Any]:
    """`Dispatcher` records: what chooses among a tuned graph's kernels, at sizes that it was not tuned for."""


@hookspec
def register_method() -> list[Any]:
    """`Method` records: the functions behind methods that the core only declares."""


@hookspec
def register_command() -> list[Any]:
    """`Command` records: subcommands of the `hidet` program."""
