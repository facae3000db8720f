"""`hidet inspect` on a saved module, task or app: a line for each of its functions and builds."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from hidet.cli.building import refuse_building
from hidet.cli.text import counted, print_json, print_table, printable, spec_record
from hidet_core import HidetValueError, TensorSpec
from hidet_core.runtime import Variant


def _record(name: str, variant: Variant, inputs: Sequence[Any]) -> dict[str, Any]:
    return {
        "name": name,
        "arch": variant.arch,
        "lacking": variant.lacking,
        "kernels": [step.name for step in variant.plan.steps],
        "inputs": [
            spec_record(x) if isinstance(x, TensorSpec) else {"name": x.name, "dtype": x.dtype.name, "kind": x.kind}
            for x in inputs
        ],
        "outputs": list(map(spec_record, variant.plan.signature.outputs)),
    }


def _row(name: str, variant: Variant, inputs: Sequence[Any]) -> tuple[str, ...]:
    takes, gives = (", ".join(map(str, each)) for each in (inputs, variant.plan.signature.outputs))
    arch = variant.arch + (f" (this machine lacks {variant.lacking})" if variant.lacking else "")
    return name, arch, counted(len(variant.plan.steps), "kernel"), f"({takes})" + (f" -> ({gives})" if gives else "")


def print_bundle(arguments: Namespace, kind: str, parts: Sequence[tuple[str, Variant, Sequence[Any]]]) -> None:
    refuse_building(arguments)
    if arguments.source or arguments.graph or arguments.picture or arguments.size:
        raise HidetValueError(f"{arguments.model} holds a {kind}, of which there is only a summary, plain or --json")
    if arguments.json:
        print_json({"model": arguments.model, "kind": kind, "parts": [_record(*part) for part in parts]})
    else:
        print(printable(f"{arguments.model}: a {kind}"))
        print_table([_row(*part) for part in parts], "<<><")
