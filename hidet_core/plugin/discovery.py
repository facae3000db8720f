"""Find plugins through their entry points and load those that are enabled."""

import inspect
import re
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import pluggy
from attrs import define

from hidet_core.errors import PluginError, PluginWarning, suggest
from hidet_core.plugin import hooks
from hidet_core.plugin.config import Setting
from hidet_core.plugin.settings import DISABLED, REQUIRED

DISTRIBUTION = "hidet-core"
TOO_EARLY = (
    "a plugin cannot use the registry while it is being imported; "
    "build rules and patterns inside its hooks, and return them instead of registering them"
)
# The version of the hooks and of the names that plugins may use. It rises when they change.
INTERFACE_VERSION = 2
_UNSET = Setting((), "")


@define
class Plugin:
    """An installed plugin. `reason` says why it is not active."""

    name: str
    distribution: str
    version: str
    state: Literal["active", "disabled", "failed"] = "active"
    reason: str = ""

    @property
    def bundled(self) -> bool:
        return self.distribution == DISTRIBUTION


def leave_out(plugin: Plugin, reason: str) -> None:
    """Mark a plugin as failed: with a warning, or with an error if the configuration requires it."""
    reason = " ".join(reason.split())
    required = REQUIRED.setting() or _UNSET
    if plugin.name in required.value:
        raise PluginError(f"the plugin {plugin.name!r} is required by {required.origin}, but {reason}")
    plugin.state, plugin.reason = "failed", reason
    warnings.warn(f"the plugin {plugin.name!r} is left out: {reason}", PluginWarning, stacklevel=2)


def _check_names(plugins: dict[str, Plugin], disabled: Setting, required: Setting) -> None:
    for name in required.value:
        if name not in plugins:
            raise PluginError(
                f"the plugin {name!r} is required by {required.origin}, but is not installed; {suggest(name, plugins)}"
            )
        if name in disabled.value:
            raise PluginError(f"the plugin {name!r} is required by {required.origin} and disabled by {disabled.origin}")
    for name in disabled.value:
        # One configuration may serve machines with different plugins, so this is no error.
        if name not in plugins:
            message = (
                f"{disabled.origin} disables the plugin {name!r}, which is not installed; {suggest(name, plugins)}"
            )
            warnings.warn(message, PluginWarning, stacklevel=2)


def _refusal_of(version: object) -> str | None:
    """Why a plugin that declares this `HIDET_INTERFACE` cannot work here."""
    if type(version) is not int or version < 1:
        return f"its HIDET_INTERFACE must be a number from 1 on, not {version!r}"
    if version > INTERFACE_VERSION:
        return f"it is written for plugin interface {version}, and this has {INTERFACE_VERSION}; upgrade {DISTRIBUTION}"
    return None


def _declared_in_source(module: str) -> int:
    """That of a module that cannot be imported, as one that needs newer names cannot."""
    with suppress(Exception):
        spec = find_spec(module)
        source = Path(spec.origin).read_bytes() if spec and spec.origin else b""
        if found := re.search(rb"^HIDET_INTERFACE\b[^=\n]*= *(\d+)", source, re.MULTILINE):
            return int(found[1])
    return 1


def _is_bare_function(manager: pluggy.PluginManager, module: Any, attribute: str) -> bool:
    """Whether `module` itself defines it, and not as a specification. It may well import a function of that name."""
    own = inspect.getmodule(getattr(module, attribute)) is module
    return own and manager.parse_hookspec_opts(module, attribute) is None


def _register(manager: pluggy.PluginManager, plugins: dict[str, Plugin], name: str, module: object) -> None:
    specified = [hook for hook, caller in vars(manager.hook).items() if caller.has_spec()]
    dormant = [f"register_{other.name}_converter" for other in plugins.values() if other.state != "active"]
    for attribute in dir(module):
        marks = manager.parse_hookimpl_opts(module, attribute)
        if marks is None and attribute in specified and _is_bare_function(manager, module, attribute):
            return leave_out(plugins[name], f"its function {attribute} lacks the decorator @hookimpl")
        hook = marks and (marks.get("specname") or attribute)
        if marks and hook and hook not in specified + dormant and not marks.get("optionalhook"):
            return leave_out(
                plugins[name],
                f"it implements the unknown hook {hook!r}; {suggest(hook, specified)}",
            )
    try:
        manager.register(module, name)
    except (pluggy.PluginValidationError, ValueError) as error:
        leave_out(plugins[name], str(error))


def discover() -> tuple[pluggy.PluginManager, dict[str, Plugin]]:
    """A manager that holds the working plugins, and the state of every installed one, by name."""
    import importlib_metadata  # noqa: PLC0415 - slow to load, and `import hidet` does not need it

    entries: dict[str, importlib_metadata.EntryPoint] = {}
    plugins: dict[str, Plugin] = {}
    for entry in importlib_metadata.entry_points(group=hooks.GROUP):
        assert entry.dist is not None
        plugin = Plugin(entry.name, entry.dist.name, entry.dist.version)
        if entry.name in plugins:
            other = plugins[entry.name].distribution
            raise PluginError(f"{other} and {plugin.distribution} both have a plugin {entry.name!r}; uninstall one")
        entries[entry.name], plugins[entry.name] = entry, plugin
    plugins = dict(sorted(plugins.items()))

    disabled = DISABLED.setting() or _UNSET
    _check_names(plugins, disabled, REQUIRED.setting() or _UNSET)

    manager = pluggy.PluginManager(hooks.GROUP)
    manager.add_hookspecs(hooks)
    modules = {}
    for name, plugin in plugins.items():
        if name in disabled.value:
            plugin.state, plugin.reason = "disabled", f"disabled by {disabled.origin}"
            continue
        try:
            module = entries[name].load()
            if getattr(getattr(module, "__spec__", None), "_initializing", False):
                raise PluginError(TOO_EARLY)  # its own import led here, so its hooks are not defined yet
            refusal = _refusal_of(getattr(module, "HIDET_INTERFACE", 1))
            functions = [] if refusal else inspect.getmembers(module, inspect.isroutine)
            if any(manager.parse_hookspec_opts(module, function) for function, _ in functions):
                manager.add_hookspecs(module)
        except (Exception, SystemExit) as error:  # whatever a stranger's import raises, the others must still load
            too_new = _refusal_of(_declared_in_source(entries[name].module))
            refusal = too_new or f"importing it raised {type(error).__name__}: {error}"
        if refusal:
            leave_out(plugin, refusal)
        else:
            modules[name] = module
    # Hooks are checked only now that every plugin has had the chance to specify its own.
    for name, module in modules.items():
        _register(manager, plugins, name, module)
    return manager, plugins
