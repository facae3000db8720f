"""`hidet new-plugin`: a copy of one of the example plugins, under a new name."""

import keyword
import re
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from hidet_core import Command, HidetValueError
from hidet_core.plugin.registry import registry

KINDS = ("rewrite", "resolve", "operator", "schedule", "backend", "library")


def _examples() -> Path:
    """A wheel has them in the package, and a checkout in examples/."""
    package = Path(__file__).parents[1]
    return package / "templates" if (package / "templates").is_dir() else package.parents[1] / "examples/plugins"


def _module_name(name: str) -> str:
    module = name.replace("-", "_")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", module) or keyword.iskeyword(module):
        raise HidetValueError(f"{name!r} cannot name a module; use lower-case words joined by - or _, as in my-rules")
    spec = find_spec(module)
    if module in registry().plugins or (spec and spec.origin):
        raise HidetValueError(f"an installed module or plugin is already named {module!r}; choose another name")
    return module


def _configure(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="of the distribution, its module and the plugin")
    parser.add_argument("--kind", choices=KINDS, required=True, help="what it brings")
    parser.add_argument("-o", "--output", metavar="FOLDER", type=Path, help="a new or empty one (NAME)")


def _run(arguments: Namespace) -> int:
    kind, module, folder = arguments.kind, _module_name(arguments.name), arguments.output or Path(arguments.name)

    def renamed(text: str) -> str:
        return text.replace(f"example_{kind}", module).replace(f"example-{kind}", module.replace("_", "-"))

    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise HidetValueError(f"{folder} is not empty; choose another folder with -o")
        for source in sorted((_examples() / kind).iterdir()):
            if source.suffix in (".py", ".toml"):
                (folder / renamed(source.name)).write_text(renamed(source.read_text("utf-8")), "utf-8")
    except OSError as error:
        raise HidetValueError(f"cannot write the project into {folder}: {error.strerror}") from None
    print(
        f'Wrote {folder}. In that folder, start from {module}.py:\n\n    pip install --editable ".[test]"\n    pytest'
    )
    return 0


NEW_PLUGIN = Command("new-plugin", "write a working plugin, with its tests, to start from", _configure, _run)
