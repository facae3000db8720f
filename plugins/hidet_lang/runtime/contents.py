"""What a saved module, task or app holds, read without loading any of its code."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from hidet_core import TensorSpec
from hidet_core.runtime import ArchiveReader, Variant, read_variant, reading
from hidet_graph_io import saved_kind
from hidet_lang.runtime.app import APP_FILE
from hidet_lang.runtime.arguments import Parameter
from hidet_lang.runtime.module import MODULE_FILE, CompiledModule, read_parameters
from hidet_lang.runtime.task import TASK_FILE, CompiledTask

Part: TypeAlias = tuple[str, Variant, list[TensorSpec | Parameter]]

_KINDS = {kind.name: kind for kind in (MODULE_FILE, TASK_FILE, APP_FILE)}


def _functions(archive: ArchiveReader, module: dict[str, Any], prefix: str = "") -> Iterator[Part]:
    for function in module["functions"]:
        variant = read_variant(archive, function["variant"])
        pairs = zip(read_parameters(function), variant.plan.signature.inputs, strict=True)
        yield prefix + function["name"], variant, [spec if x.kind == "tensor" else x for x, spec in pairs]


def _app_parts(archive: ArchiveReader) -> Iterator[Part]:
    for name, graph in archive.content["graphs"].items():
        for variant in (read_variant(archive, record) for record in graph["variants"]):
            yield f"graphs/{name}", variant, list(variant.plan.signature.inputs)
    for name, module in archive.content["modules"].items():
        yield from _functions(archive, module, f"modules/{name}/")


def saved_contents(place: str) -> tuple[str, list[Part]] | None:
    """The kind of a saved app, module or task; and the name, build and caller's inputs of each function in it.

    `place` is the file, or its folder. The result is None for anything else.
    """
    for path in Path(place), *(Path(place, each._file_name) for each in (CompiledModule, CompiledTask)):
        if kind := _KINDS.get(saved_kind(path) or ""):
            with reading(path, kind, mmap=True) as archive:
                parts = _app_parts(archive) if kind is APP_FILE else _functions(archive, archive.content)
                return kind.name, list(parts)
    return None
