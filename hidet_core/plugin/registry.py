"""The records that plugins contribute, in their declared order."""

import copy
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from attrs import frozen

from hidet_core.errors import HidetValueError, PluginError, PluginWarning, UnsupportedError, suggest
from hidet_core.plugin.config import file_settings
from hidet_core.plugin.discovery import TOO_EARLY, Plugin, discover, leave_out
from hidet_core.plugin.locks import fork_safe_lock
from hidet_core.plugin.settings import CORE_OPTIONS, Option

T = TypeVar("T")

DIRECT = "(direct call)"


@frozen
class Contribution(Generic[T]):
    """A record and the name of the plugin that supplied it."""

    record: T
    plugin: str


@frozen
class Hook(Generic[T]):
    """The reading end of a hook: its name, and which records it admits. `expected` describes them in errors."""

    name: str
    expected: str
    admits: Callable[[Any], bool]
    priority: Callable[[T], int] = lambda record: getattr(record, "priority", 0)

    @staticmethod
    def of(name: str, kind: type[T]) -> "Hook[T]":
        """A hook whose records are instances of `kind`."""
        return Hook(name, f"{kind.__name__} instances", lambda record: isinstance(record, kind))

    def contributions(self) -> list[Contribution[T]]:
        """What was registered, strongest first."""
        return registry().contributions(self)

    def records(self) -> list[T]:
        """Every plugin's records, in the order in which they are tried."""
        return [contribution.record for contribution in self.contributions()]

    def find(self, purpose: str, name: str | None = None) -> Contribution[T]:
        """The strongest record, or the one called `name`. Failing that, "no enabled plugin `purpose`" and a remedy."""
        found = self.contributions()
        names = [getattr(each.record, "name", "") for each in found]
        if found and (name is None or name in names):
            return found[0 if name is None else names.index(name)]
        if name is None:
            raise UnsupportedError("; ".join([f"no enabled plugin {purpose}", *registry().absences()]))
        install = f"pip install its plugin (of the installed ones, {suggest(name, names)})"
        remedy = registry().explain_absence(name) or "; ".join([*registry().absences(), install])
        raise UnsupportedError(f"no enabled plugin {purpose} {name!r}; {remedy}")


OPTIONS: Hook[Option[Any]] = Hook.of("register_option", Option)


class Registry:
    """Calls each hook once, when its records are first needed."""

    def __init__(self) -> None:
        self._manager, self.plugins = discover()
        self.is_altered = False
        self._collected: dict[str, list[Contribution[Any]]] = {}
        self._direct: defaultdict[str, list[Contribution[Any]]] = defaultdict(list)
        self._check_settings()

    def contributions(self, hook: Hook[T]) -> list[Contribution[T]]:
        """Direct calls, latest first; then by priority, outside plugins before bundled ones, and plugin name."""
        if hook.name not in self._collected:
            with _lock:
                if hook.name not in self._collected:
                    self._collected[hook.name] = self._collect(hook)
        working = [found for found in self._collected[hook.name] if self.plugins[found.plugin].state == "active"]
        return self._direct[hook.name][::-1] + working

    def add(self, hook: Hook[T], record: T) -> None:
        self._direct[hook.name].append(Contribution(record, DIRECT))
        self.is_altered = True

    def clear(self, hook: Hook[T]) -> None:
        """Forget every record of a hook, the plugins' too."""
        self._collected[hook.name], self._direct[hook.name] = [], []
        self.is_altered = True

    def copy(self) -> "Registry":
        """One whose records can be added to and cleared, and whose plugins replaced, without changing this."""
        clone = copy.copy(self)
        clone.plugins, clone._collected = dict(self.plugins), dict(self._collected)
        clone._direct = defaultdict(list, {hook: list(records) for hook, records in self._direct.items()})
        return clone

    def records_of(self, plugin: str) -> dict[str, list[Any]]:
        """For showing: what each of a plugin's hooks returns, called anew."""
        module = self._manager.get_plugin(plugin)
        return {
            hook: _call(Hook(hook, "records", lambda record: True), own.function, self.plugins[plugin])
            for hook in self.hooks_of(plugin)
            for own in getattr(self._manager.hook, hook).get_hookimpls()
            if own.plugin is module
        }

    def packages(self) -> dict[str, str]:
        """The top-level module of each active plugin."""
        active = [name for name, plugin in self.plugins.items() if plugin.state == "active"]
        entries = {name: inspect.getmodule(self._manager.get_plugin(name)) for name in active}
        return {name: module.__name__.partition(".")[0] for name, module in entries.items() if module}

    def hooks_of(self, plugin: str) -> list[str]:
        """The names of the hooks that a plugin implements."""
        module = self._manager.get_plugin(plugin)
        return sorted(caller.name for caller in self._manager.get_hookcallers(module) or ()) if module else []

    def explain_absence(self, name: str) -> str | None:
        """Why the installed plugin `name` is not at work, and what to do; None if it is, or is not installed."""
        plugin = self.plugins.get(name)
        if plugin is None or plugin.state == "active":
            return None
        if plugin.state == "failed":
            return f"the plugin {name!r} failed to load: {plugin.reason}"
        return f"the plugin {name!r} is {plugin.reason}; remove {name!r} from that list to turn it on"

    def absences(self) -> list[str]:
        """`explain_absence` of each plugin that is not at work."""
        return [reason for name in self.plugins if (reason := self.explain_absence(name))]

    def options(self) -> dict[str, Option[Any]]:
        """Those of the core and of the active plugins, by name."""
        options = {option.name: option for option in CORE_OPTIONS}
        for found in self.contributions(OPTIONS):
            if options.setdefault(found.record.name, found.record) is not found.record:
                leave_out(self.plugins[found.plugin], f"it declares the option {found.record.name!r}, which exists")
        return options

    def _check_settings(self) -> None:
        """Refuse a bad value or an unknown key now, whether or not anything goes on to read it."""
        options = self.options()
        for option in options.values():
            option.setting()
        for key, setting in file_settings():
            table = key.partition(".")[0]
            if key in options or self.explain_absence(table):
                continue
            if key == "plugins.enable":
                raise HidetValueError(f"{setting.origin}: there is no {key!r}: a plugin is on unless it is disabled")
            message = f"{setting.origin}: unknown setting {key!r}; {suggest(key, options)}"
            if table != key or not self.absences():
                raise HidetValueError(message)
            # A plugin that is not loaded cannot say which keys are its own.
            warnings.warn("; ".join([message, *self.absences()]), PluginWarning, stacklevel=2)

    def _collect(self, hook: Hook[T]) -> list[Contribution[T]]:
        found: list[Contribution[T]] = []
        caller = getattr(self._manager.hook, hook.name, None)
        for implementation in caller.get_hookimpls() if caller else ():
            plugin = self.plugins[implementation.plugin_name]
            if plugin.state == "active":
                found += [Contribution(record, plugin.name) for record in _call(hook, implementation.function, plugin)]
        return sorted(found, key=lambda c: (-hook.priority(c.record), self.plugins[c.plugin].bundled, c.plugin))


def _call(hook: Hook[T], function: Callable[[], Any], plugin: Plugin) -> list[T]:
    try:
        records = function()
    except (Exception, SystemExit) as error:  # one broken plugin must not end the load
        leave_out(plugin, f"its {hook.name} raised {type(error).__name__}: {error}")
        return []
    if not isinstance(records, list | tuple) or not all(map(hook.admits, records)):
        leave_out(plugin, f"its {hook.name} must return a list of {hook.expected}, not {records!r}")
        return []
    return list(records)


_lock = fork_safe_lock()
_registry: Registry | None = None
_discovering = False


def explain_absence(plugin: str) -> str | None:
    """Why an installed plugin is not at work, and what to do; None if it is, or is not installed."""
    return registry().explain_absence(plugin)


def registry() -> Registry:
    """The process's registry. Plugins are discovered on first use, not on import."""
    global _registry, _discovering
    if _registry is None:
        with _lock:
            if _discovering:  # only this thread can hold the lock, so the call comes from a plugin's import
                raise PluginError(TOO_EARLY)
            if _registry is None:
                _discovering = True
                try:
                    _registry = Registry()
                finally:
                    _discovering = False
    return _registry
