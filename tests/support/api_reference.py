"""Writes docs/api.md from the code: `python -m tests.support.api_reference`.

The page is also the snapshot of the public interface. A test compares it, so that every change shows in review.
"""

import importlib
import inspect
import pkgutil
import re
from enum import Enum
from functools import cached_property

import hidet
import hidet_ops
from hidet_core import Backend
from hidet_core.plugin import hooks
from hidet_core.runtime.binary import Loader
from hidet_lang import declarations
from hidet_lang.module import ScriptModule
from hidet_onnx.plugin import register_onnx_converter
from hidet_torch.plugin import register_torch_converter
from tests.support.processes import ROOT

PAGE = ROOT / "docs/api.md"
INTRODUCTION = """# Reference

Every public name, with its arguments and the start of its docstring; `help` gives the rest. What is here keeps
working in later releases, and all else is private. `hidet_ops` is also `hidet.ops` and `hidet.graph.ops`, and
`hidet_lang` is also `hidet.lang`. `hidet_core.program` is imported as `from hidet_core import program`.
`python -m tests.support.api_reference` writes this page, and `make test` checks it.
"""
_LANGUAGE = ["hidet_lang", *(f"hidet_lang.{part}" for part in ("types", "mapping", "layout", "cuda", "ir"))]
_OTHERS = [
    "hidet_ops",
    *_LANGUAGE,
    "hidet_core",
    "hidet_core.ir",
    "hidet_core.program",
    "hidet_onnx",
    "hidet_onnx.backend",
    "hidet_torch",
    "hidet_cpu",
]
# Only builds, loads and frontends make these, so their constructors are no promise.
_MADE_BY_US = {"CompiledFunction", "CompiledGraph", "CudaGraph", "OnnxNode"}
# The public attributes that are neither properties nor a record's fields.
_ATTRIBUTES = {
    "Backend": "name memory priority",
    "CompiledApp": "graphs modules tensors attributes name",
    "CompiledFunction": "name func_type",
    "CompiledGraph": "graph_string",
    "CompiledModule": "functions",
    "CompiledTask": "sizes",
    "FlowGraph": "inputs outputs nodes usage_count input_names output_names",
    "OnnxModule": "input_names output_names",
    "OnnxNode": "name op_type opset num_outputs device guards",
    "Operator": "name inputs attrs task outputs",
    "PassContext": "instruments configs",
    "ResolveRule": "phase backend priority",
    "SubgraphRewriteRule": "name phase backend priority",
    "Task": "name inputs outputs attrs",
    "Tensor": "shape dtype device storage layout trace",
}
_SPARSE = ["hidet_sparse.nn", "hidet_sparse.nn.functional", "hidet_sparse.utils.helpers"]


def _modules():
    walked = [found.name for found in pkgutil.walk_packages(hidet.__path__, "hidet.")]
    own = [name for name in walked if not re.search(r"\.(_|cli|testing\.)", name)]
    extras = sorted(folder.name for folder in ROOT.glob("plugins/extras/*/hidet_*"))
    parts = [found.name for found in pkgutil.iter_modules(hidet_ops.__path__)]
    operators = [f"hidet_ops.{part}" for part in parts if part[0] != "_" and part != "plugin"]
    return [*sorted({"hidet", *own, "hidet.option"}), *_OTHERS, *extras, *_SPARSE], operators


def _exports(module):
    """`__all__`, or else what the module itself defines."""
    if hasattr(module, "__all__"):
        return sorted(module.__all__)
    return sorted(k for k, v in vars(module).items() if k[0] != "_" and getattr(v, "__module__", "") == module.__name__)


class _Shown(str):
    __repr__ = str.__str__


def _arguments(function, skip=0):
    try:
        parameters = list(inspect.signature(function).parameters.values())[skip:]
    except (TypeError, ValueError):
        return "(...)"

    def bare(parameter):
        is_plain = parameter.default is parameter.empty or not re.search(r"<|NOTHING", repr(parameter.default))
        return parameter.replace(annotation=parameter.empty, default=parameter.default if is_plain else _Shown("..."))

    return str(inspect.Signature(list(map(bare, parameters))))


def _entry(heading, thing):
    text = thing.__doc__ if inspect.isroutine(thing) or isinstance(thing, type | property | cached_property) else None
    summary = " ".join((text or "").strip().split("\n\n")[0].split())
    return f"- `{heading}`{': ' if summary else ''}{summary}"


def _attributes(kind):
    if kind.__name__ in _ATTRIBUTES and kind.__module__ != "hidet_onnx.backend":  # it has a Backend too
        names = _ATTRIBUTES[kind.__name__].split()
        source = "".join(inspect.getsource(each) for each in kind.__mro__ if each.__module__.startswith("hidet"))
        kept = [
            name for name in names if hasattr(kind, name) or re.search(rf"self\.{name}\b|^    {name}:", source, re.M)
        ]
        yield f"- Attributes: {', '.join(f'`{name}`' for name in kept)}"


def _members(kind):
    yield from _attributes(kind)
    inherited = vars(Loader) if kind is Backend else {}  # its base is private
    for name, member in {**vars(kind), **inherited}.items():
        if name[0] == "_" or "own use" in (member.__doc__ or ""):
            continue
        if isinstance(member, property | cached_property):
            yield _entry(name, member)
        elif inspect.isfunction(member) or isinstance(member, staticmethod | classmethod):
            yield _entry(name + _arguments(getattr(kind, name), inspect.isfunction(member)), getattr(kind, name))


def _section(name, seen):
    module, lines, again = pkgutil.resolve_name(name), [], []
    for export in _exports(module):
        thing = getattr(module, export)
        if (
            not (inspect.isclass(thing) or inspect.isroutine(thing))
            or not thing.__module__.startswith("hidet")
            or id(thing) in seen
        ):
            again.append(export)
        else:
            seen[id(thing)] = thing
            # An enumeration's signature depends on Python's version.
            is_bare = export in _MADE_BY_US or (inspect.isclass(thing) and issubclass(thing, BaseException | Enum))
            lines.append(_entry(export + ("" if is_bare else _arguments(thing)), thing))
            kind = ScriptModule if export == "script_module" else thing  # only that function makes one
            lines += [f"  {line}" for line in _members(kind)] if inspect.isclass(kind) else []
    also = f"{'Also' if lines else 'Has'} {', '.join(f'`{export}`' for export in again)}." if again else ""
    return "\n\n".join(filter(None, [f"## {name}", "\n".join(lines), also])) if lines or again else ""


def _operator_classes(names):
    rows = []
    for name in names:
        module = importlib.import_module(name)
        classes = [export for export in _exports(module) if export.endswith(("Op", "Task"))]
        rows += [f"| `{name}` | {', '.join(f'`{each}`' for each in classes)} |"] if classes else []
    return "\n".join(
        ["## Operator classes", "", "| Module, also under `hidet.graph.ops` | Classes |", "|---|---|", *rows]
    )


def _operator_helpers(names, seen):
    """What an operator module exports besides its classes, and `hidet_ops` does not."""
    lines = []
    for name in names:
        module = importlib.import_module(name)
        for export in _exports(module):
            thing = getattr(module, export)
            if not export.endswith(("Op", "Task")) and id(thing) not in seen:
                lines.append(_entry(f"{name}.{export}{_arguments(thing) if inspect.isroutine(thing) else ''}", thing))
    return "\n".join(["## Only in the operator modules", "", *lines])


def _hooks():
    own = [getattr(hooks, name) for name in _exports(hooks) if name.startswith("register_")]
    public = [hook for hook in own if not hook.__doc__.startswith("The core's own")]
    lines = [
        _entry(f"{hook.__name__}()", hook) for hook in (*public, register_onnx_converter, register_torch_converter)
    ]
    return "\n".join(["## Hooks", "", *lines])


def _kernel_settings():
    kinds = ", ".join(f"`{kind}`" for kind in declarations._KINDS)
    launch = ", ".join(f"`{name}`" for name in inspect.get_annotations(type(declarations.attrs.cuda)))
    return f"## Set inside a kernel\n\n- `attrs.func_kind`, one of {kinds}\n- `attrs.cuda`, which has {launch}"


def page():
    (modules, operators), seen = _modules(), {}
    sections = [_section(name, seen) for name in modules]
    sections += [_operator_classes(operators), _operator_helpers(operators, seen), _kernel_settings(), _hooks()]
    return "\n\n".join([INTRODUCTION.strip(), *filter(None, sections)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
