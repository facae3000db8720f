"""Tables, amounts and names, for a terminal."""

import json
import os
from collections.abc import Sequence
from typing import Any

from hidet_core import TensorSpec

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


def print_json(report: dict[str, Any]) -> None:
    print(json.dumps({"version": 1, **report}, indent=1, allow_nan=False))
