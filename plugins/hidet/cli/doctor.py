"""`hidet doctor`: check that this machine can compile and run models, and say what to mend."""

import platform
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from attrs import frozen

import hidet
from hidet.cli.plugins import examine_plugins
from hidet_core import Command, HidetError, PluginError, find_backend, option, usable_cores
from hidet_core.plugin.config import user_config_file
from hidet_core.plugin.registry import registry
from hidet_core.tensor.storage import BACKENDS

# Distribution, and what needs it.
_OPTIONAL = {"onnx": "reading ONNX models", "onnxruntime": "the benchmarks", "torch": "sharing tensors with PyTorch"}


@frozen
class Finding:
    """A "note" is worth knowing, and only "FAIL" makes the exit status non-zero."""

    status: Literal["ok", "note", "FAIL"]
    topic: str
    detail: str


def _versions() -> Iterator[Finding]:
    yield Finding("ok", "hidet-core", f"{hidet.__version__} in {Path(hidet.__file__).parent}")
    yield Finding("ok", "python", f"{platform.python_version()} at {sys.executable}, on {platform.platform()}")


def _configuration() -> Iterator[Finding]:
    for key, each in sorted(registry().options().items()):
        if setting := each.setting():
            value = list(setting.value) if isinstance(setting.value, tuple) else setting.value
            yield Finding("ok", "configuration", f"{key} = {value!r}, from {setting.origin}")
    absent = "" if user_config_file().is_file() else " (absent)"
    yield Finding("ok", "configuration", f"the user's file is {user_config_file()}{absent}")


def _cache() -> Iterator[Finding]:
    folder = Path(option.get_cache_dir())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"a full disk still creates an empty file")
    except OSError as error:
        advice = "point HIDET_CACHE_DIR at a writable folder"
        yield Finding("FAIL", "cache", f"cannot write to {folder}: {error.strerror or error}; {advice}")
    else:
        yield Finding("ok", "cache", f"{folder} is writable")


def _threads() -> Iterator[Finding]:
    threads, cores = option.get_num_threads(), usable_cores()
    yield Finding("ok" if threads <= cores else "note", "threads", f"{threads}; usable cores: {cores}")


def _plugins() -> Iterator[Finding]:
    plugins = examine_plugins()
    yield Finding("ok", "plugins", ", ".join(plugin.name for plugin in plugins if plugin.state == "active") or "none")
    for plugin in plugins:
        if plugin.state != "active":
            yield Finding("FAIL" if plugin.state == "failed" else "note", f"plugin {plugin.name}", plugin.reason)


def _backends() -> Iterator[Finding]:
    names = dict.fromkeys(driver.name for driver in BACKENDS.records())
    if not names:
        raise PluginError("no active plugin has one, so nothing can be compiled")
    for name in names:
        try:
            findings = find_backend(name).diagnose()
        except HidetError as error:
            yield Finding("FAIL", f"back end {name}", str(error))
        else:
            for detail in [f"{topic}: {text}" for topic, text in findings.items()] or ["present"]:
                yield Finding("ok", f"back end {name}", detail)


def _packages() -> Iterator[Finding]:
    import importlib_metadata  # noqa: PLC0415 - slow to load

    for name, purpose in _OPTIONAL.items():
        try:
            yield Finding("ok", name, importlib_metadata.version(name))
        except importlib_metadata.PackageNotFoundError:
            yield Finding("note", name, f"not installed; needed only for {purpose}")


_CHECKS: dict[str, Callable[[], Iterator[Finding]]] = {
    "versions": _versions,
    "configuration": _configuration,
    "cache": _cache,
    "threads": _threads,
    "plugins": _plugins,
    "back ends": _backends,
    "packages": _packages,
}


def _examine() -> list[Finding]:
    findings: list[Finding] = []
    for topic, check in _CHECKS.items():
        try:
            findings.extend(check())
        except HidetError as error:
            # A broken configuration stops most checks with the same error, and once is enough.
            if all(finding.detail != str(error) for finding in findings):
                findings.append(Finding("FAIL", topic, str(error)))
    return findings


def _run(arguments: Namespace) -> int:
    findings = _examine()
    width = max(len(finding.topic) for finding in findings)
    for finding in findings:
        print(f"{finding.status:<4}  {finding.topic:<{width}}  {finding.detail}")
    return int(any(finding.status == "FAIL" for finding in findings))


DOCTOR = Command("doctor", "check the toolchain, the cache, the configuration and the plugins", lambda _: None, _run)
