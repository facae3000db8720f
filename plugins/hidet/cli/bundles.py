"""`hidet inspect` on a saved module, task or app: a line for each of its functions and builds."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from attrs import frozen

from hidet.cli.building import refuse_building
from hidet.cli.text import counted, print_json, print_table, printable, spec_record
from hidet_core import HidetValueError, TensorSpec
from hidet_core.runtime.archive import ArchiveReader, Kind, reading
from hidet_core.runtime.identify import saved_kind
from hidet_core.runtime.variant import Variant, read_variant
from hidet_lang.runtime.app import APP_FILE
from hidet_lang.runtime.arguments import Parameter
from hidet_lang.runtime.module import MODULE_FILE, CompiledModule, read_parameters
from hidet_lang.runtime.task import TASK_FILE, CompiledTask

_KINDS = {kind.name: kind for kind in (MODULE_FILE, TASK_FILE, APP_FILE)}


@frozen
class _Part:
    """`inputs` are as a caller sees them, and not as the plan carries its scalars and pointers."""

    name: str
    variant: Variant
    inputs: list[TensorSpec | Parameter]


def find_bundle(model: str) -> tuple[Path, Kind] | None:
    """The file and what it holds, if `model` is such a file or the folder of a module or task."""
    for path in Path(model), *(Path(model, each._file_name) for each in (CompiledModule, CompiledTask)):
        if kind := _KINDS.get(saved_kind(path) or ""):
            return path, kind
    return None


def _functions(archive: ArchiveReader, module: dict[str, Any], prefix: str = "") -> Iterator[_Part]:
    for function in module["functions"]:
        variant = read_variant(archive, function["variant"])
        pairs = zip(read_parameters(function), variant.plan.signature.inputs, strict=True)
        yield _Part(prefix + function["name"], variant, [spec if x.kind == "tensor" else x for x, spec in pairs])


def _app_parts(archive: ArchiveReader) -> Iterator[_Part]:
    for name, graph in archive.content["graphs"].items():
        for variant in (read_variant(archive, record) for record in graph["variants"]):
            yield _Part(f"graphs/{name}", variant, list(variant.plan.signature.inputs))
    for name, module in archive.content["modules"].items():
        yield from _functions(archive, module, f"modules/{name}/")


def _record(part: _Part) -> dict[str, Any]:
    variant = part.variant
    return {
        "name": part.name,
        "arch": variant.arch,
        "lacking": variant.lacking,
        "kernels": [step.name for step in variant.plan.steps],
        "inputs": [
            spec_record(x) if isinstance(x, TensorSpec) else {"name": x.name, "dtype": x.dtype.name, "kind": x.kind}
            for x in part.inputs
        ],
        "outputs": list(map(spec_record, variant.plan.signature.outputs)),
    }


def _row(part: _Part) -> tuple[str, ...]:
    variant = part.variant
    inputs, outputs = (", ".join(map(str, each)) for each in (part.inputs, variant.plan.signature.outputs))
    arch = variant.arch + (f" (this machine lacks {variant.lacking})" if variant.lacking else "")
    signature = f"({inputs})" + (f" -> ({outputs})" if outputs else "")
    return part.name, arch, counted(len(variant.plan.steps), "kernel"), signature


def print_bundle(arguments: Namespace, path: Path, kind: Kind) -> None:
    refuse_building(arguments)
    if arguments.source or arguments.graph or arguments.picture or arguments.size:
        raise HidetValueError(f"{path} holds a {kind.name}, of which there is only a summary, plain or --json")
    with reading(path, kind, mmap=True) as archive:
        parts = list(_app_parts(archive) if kind is APP_FILE else _functions(archive, archive.content))
    if arguments.json:
        print_json({"model": arguments.model, "kind": kind.name, "parts": list(map(_record, parts))})
    else:
        print(printable(f"{arguments.model}: a {kind.name}"))
        print_table(list(map(_row, parts)), "<<><")
