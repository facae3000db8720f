"""Tables, amounts and names, for a terminal."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from hidet_core import TensorSpec
from hidet_core.ir import Dim, Symbol, size_evaluator, symbols_in
from hidet_core.runtime import Plan, Step

_NODES_SHOWN = 3


def printable(text: object) -> str:
    """Names come from the model, and must not steer a terminal or break a line."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def amount(nbytes: float) -> str:
    for unit in "B", "KiB", "MiB", "GiB":
        if nbytes < 1024 or unit == "GiB":
            break
        nbytes /= 1024
    return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"


def counted(number: int, noun: str, plural: str = "") -> str:
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def some_nodes(sources: Sequence[str]) -> str:
    """The first few, with the folder that they share written once: `/fc/{MatMul, Add}`."""
    shown, more = sources[:_NODES_SHOWN], len(sources) - _NODES_SHOWN
    shared = os.path.commonprefix(shown).rpartition("/")[0] if len(shown) > 1 else ""  # noqa: RUF071 - not paths
    names = ", ".join(name[len(shared) + 1 :] if shared else name for name in shown)
    return (f"{shared}/{{{names}}}" if shared else names) + (f" and {more} more" if more > 0 else "")


def print_table(rows: Sequence[Sequence[object]], alignment: str) -> None:
    """`alignment` has a "<" or a ">" for each column."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(f"{cell:{side}{n}}" for cell, side, n in zip(row, alignment, widths, strict=True)).rstrip())


def spec_record(spec: TensorSpec) -> dict[str, Any]:
    shape = [size if isinstance(size, int) else str(size) for size in spec.shape]
    return {"name": spec.name, "dtype": spec.dtype.name, "shape": shape}


def size_or_text(sizes: Mapping[Symbol, int], size: Dim) -> int | str:
    """The value of `size`; or its spelling, if it is data-dependent."""
    return size_evaluator(sizes)(size) if sizes.keys() >= set(symbols_in([size])) else str(size)


def kernel_record(step: Step, plan: Plan, sizes: Mapping[Symbol, int]) -> dict[str, Any]:
    """A plan with loops or branches may run a kernel any number of times, so its FLOPs are not counted."""
    return {
        "name": step.name,
        "provider": step.provider,
        "nodes": step.sources,
        "output_shapes": [[size_or_text(sizes, size) for size in spec.shape] for spec in step.outputs],
        "flops": size_or_text(sizes, step.flops) if plan.has_fixed_work else None,
    }


def kernel_cells(record: dict[str, Any]) -> tuple[str, str]:
    """The columns "output" and "nodes" of a table of kernels."""
    return " ".join("x".join(map(str, shape)) for shape in record["output_shapes"]), some_nodes(record["nodes"])


def print_json(report: dict[str, Any]) -> None:
    print(json.dumps({"version": 1, **report}, indent=1, allow_nan=False))
