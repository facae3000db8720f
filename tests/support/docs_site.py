"""MkDocs hooks that generate the reference: a page for each public module, and one of the commands' options."""

import contextlib
import inspect
import io
import pkgutil
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from mkdocs.structure.files import File

from hidet.cli import main
from tests.support.api_reference import arguments_of, entries
from tests.support.processes import ROOT


def _help(*command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    return printed.getvalue()


def _options():
    commands = re.findall(r"^    (\w[\w-]*)", _help(), re.MULTILINE)
    return "# Command options\n" + "".join(f"\n## `hidet {name}`\n\n```text\n{_help(name)}```\n" for name in commands)


def _section(entry, text=None):
    heading = "###" if "." in entry.name else "##"
    signature = f"```python\n{entry.name}{entry.arguments}\n```\n\n" if entry.arguments else ""
    text = inspect.cleandoc(inspect.getdoc(entry.thing) or "" if text is None else text)
    return f"{heading} `{entry.name}` {{#{entry.name}}}\n\n{signature}{text}\n"


def _resolved(entry):
    """What a name that the snapshot lists bare stands for, if it is a class or a function."""
    is_global = "." not in entry.name and entry.module != "hooks"
    thing = getattr(pkgutil.resolve_name(entry.module), entry.name, None) if is_global else None
    return thing if inspect.isclass(thing) or inspect.isroutine(thing) else None


def _module_page(module, members):
    homes = {id(entry.thing): entry for each in _modules().values() for entry in each if entry.thing is not None}
    sections, others = [], []
    for entry in members:
        if entry.thing is not None:
            sections.append(_section(entry))
        elif (thing := _resolved(entry)) is None:
            others.append(f"`{entry.name}`")
        elif home := homes.get(id(thing)):
            others.append(f"[`{entry.name}`]({home.module}.md#{home.name})")
        elif inspect.isclass(thing) and thing.__module__.startswith("hidet"):  # an operator's class or task
            sections.append(_section(entry._replace(arguments=arguments_of(thing)), thing.__doc__ or ""))
        else:
            others.append(f"`{entry.name}`")
    if others:
        sections.append(f"## Other names\n\nConstants, attributes and names from other modules: {', '.join(others)}.\n")
    return "\n".join([f"# {module}\n", *sections])


@cache
def _modules():
    modules = defaultdict(list)
    for entry in entries():
        modules[entry.module].append(entry)
    return modules


def on_files(files, config):
    pages = {module: _module_page(module, members) for module, members in _modules().items()}
    for name, text in {**pages, "options": _options()}.items():
        files.append(File.generated(config, f"reference/{name}.md", content=text))
    return files


def on_page_markdown(markdown, page, **_):
    """The site has no copy of the repository, so a link that leaves docs/ becomes a path."""

    def as_path(link):
        target = (Path(ROOT, "docs", page.file.src_uri).parent / link[2]).resolve()
        if target.is_relative_to(ROOT.resolve() / "docs"):
            return link[0]
        path = str(target.relative_to(ROOT.resolve()))
        return f"`{path}`" if path.endswith(link[1]) else f"{link[1]} (`{path}`)"

    if page.file.src_uri == "api.md":
        markdown += "\n" + "".join(f"\n- [{module}](reference/{module}.md)" for module in _modules())
    return re.sub(r"\[([^\]]*)\]\((\.\./[^)#]*)[^)]*\)", as_path, markdown)
