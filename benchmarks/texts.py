"""Running text for the measurements of accuracy. None is kept in the repository: any plain-text book will do."""

import re
from pathlib import Path

from benchmarks.errors import BenchmarkError

# Title pages, tables and headings are shorter than this.
_SHORTEST_PARAGRAPH = 200


def paragraphs(path: Path) -> list[str]:
    """The paragraphs of prose, each on one line, without the underscores that stand for italics."""
    try:
        text = path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise BenchmarkError(f"cannot read {path}: {error}") from None
    joined = (" ".join(block.replace("_", "").split()) for block in re.split(r"\n\s*\n", text))
    return [paragraph for paragraph in joined if len(paragraph) >= _SHORTEST_PARAGRAPH]


def sentences(path: Path, count: int) -> list[str]:
    """The first `count` that have from 5 to 40 words."""
    found = [each for paragraph in paragraphs(path) for each in re.split(r"(?<=[a-z]{3}[.?!]) (?=[A-Z])", paragraph)]
    if len(found := [each for each in found if 5 <= len(each.split()) <= 40]) < count:
        raise BenchmarkError(f"{path} has {len(found)} sentences of 5 to 40 words, and {count} are needed")
    return found[:count]
