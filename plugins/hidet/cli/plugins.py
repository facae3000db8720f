"""`hidet plugins`: what is installed, and whether it is at work."""

import warnings
from argparse import ArgumentParser, Namespace
from typing import Any

from hidet.cli.text import print_table
from hidet_core import Command, HidetValueError, Hook, PluginWarning, suggest
from hidet_core.build.schedule import SCHEDULES
from hidet_core.graph.frontend import FRONTENDS
from hidet_core.passes.graph_pass import PASSES
from hidet_core.passes.resolve import RESOLVE_RULES
from hidet_core.passes.rewrite import REWRITE_RULES
from hidet_core.plugin.discovery import Plugin
from hidet_core.plugin.methods import METHODS
from hidet_core.plugin.registry import registry
from hidet_core.runtime.host import HOST_FUNCTIONS
from hidet_core.tensor.dispatch import OPERATORS
from hidet_core.tensor.storage import BACKENDS
from hidet_offload import PatternTable
from hidet_offload.pattern_table import PATTERN_TABLES

COMMANDS = Hook.of("register_command", Command)

_HOOKS: list[Hook[Any]] = [OPERATORS, FRONTENDS, REWRITE_RULES, RESOLVE_RULES, PASSES, SCHEDULES, BACKENDS, COMMANDS]
_HOOKS += [PATTERN_TABLES, HOST_FUNCTIONS, METHODS]


def examine_plugins() -> list[Plugin]:
    """Every installed plugin, after calling the core's hooks: a bad record shows only when its hook is called."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the plugin .* is left out", PluginWarning)  # its `reason` says the same
        for hook in _HOOKS:
            hook.contributions()
    return list(registry().plugins.values())


def _describe(record: Any) -> str:
    match record:
        case (type() as op_class, rule):
            return f"{_describe(rule)} for {op_class.__name__}"
        case PatternTable(name, composites):
            return f"{name}: {', '.join(row.name for row in composites)}"
    names = (getattr(record, field, None) for field in ("name", "op_type", "op"))
    name = next((str(name) for name in names if name), type(record).__name__)
    return f"{name} on {backend}" if (backend := getattr(record, "backend", None)) else name


def _configure(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="also list each record that this plugin contributes")


def _run(arguments: Namespace) -> int:
    plugins = {plugin.name: plugin for plugin in examine_plugins()}
    if (name := arguments.name) is not None and name not in plugins:
        raise HidetValueError(f"no plugin {name!r} is installed; {suggest(name, plugins)}")
    rows = [("NAME", "DISTRIBUTION", "VERSION", "STATE", "HOOKS, OR WHY NOT ACTIVE")]
    for plugin in plugins.values() if name is None else [plugins[name]]:
        detail = plugin.reason or ", ".join(registry().hooks_of(plugin.name))
        rows.append((plugin.name, plugin.distribution, plugin.version, plugin.state, detail))
    print_table(rows, "<<<<<")
    if name is not None and plugins[name].state == "active":
        records = [(hook, _describe(record)) for hook, own in registry().records_of(name).items() for record in own]
        print()
        print_table([("HOOK", "RECORD"), *records], "<<")
    return 0


PLUGINS = Command("plugins", "list the installed plugins, their state and what they contribute", _configure, _run)
