"""`hidet plugins`: what is installed, and whether it is at work."""

import warnings
from argparse import Namespace
from typing import Any

from hidet.cli.text import print_table
from hidet_core import Command, Hook, PluginWarning
from hidet_core.build.schedule import SCHEDULES
from hidet_core.graph.frontend import FRONTENDS
from hidet_core.passes.graph_pass import PASSES
from hidet_core.passes.resolve import RESOLVE_RULES
from hidet_core.passes.rewrite import REWRITE_RULES
from hidet_core.plugin.discovery import Plugin
from hidet_core.plugin.registry import registry
from hidet_core.tensor.dispatch import OPERATORS
from hidet_core.tensor.storage import BACKENDS

COMMANDS = Hook.of("register_command", Command)

_HOOKS: list[Hook[Any]] = [OPERATORS, FRONTENDS, REWRITE_RULES, RESOLVE_RULES, PASSES, SCHEDULES, BACKENDS, COMMANDS]


def examine_plugins() -> list[Plugin]:
    """Every installed plugin, after calling the core's hooks: a bad record shows only when its hook is called."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the plugin .* is left out", PluginWarning)  # its `reason` says the same
        for hook in _HOOKS:
            hook.contributions()
    return list(registry().plugins.values())


def _run(arguments: Namespace) -> int:
    rows = [("NAME", "DISTRIBUTION", "VERSION", "STATE", "HOOKS, OR WHY NOT ACTIVE")]
    for plugin in examine_plugins():
        detail = plugin.reason or ", ".join(registry().hooks_of(plugin.name))
        rows.append((plugin.name, plugin.distribution, plugin.version, plugin.state, detail))
    print_table(rows, "<<<<<")
    return 0


PLUGINS = Command("plugins", "list the installed plugins, their state and their hooks", lambda parser: None, _run)
