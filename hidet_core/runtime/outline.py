"""The shape of the graph that was built, for drawing it."""

from typing import Any, TypeAlias

from attrs import frozen


@frozen
class OutlineNode:
    """An operator; or an "input" or "output", whose name is its one source. `reads` are positions of earlier nodes."""

    name: str
    type: str
    sources: tuple[str, ...]
    reads: tuple[int, ...]


Outline: TypeAlias = tuple[OutlineNode, ...]


def write_outline(outline: Outline) -> list[list[Any]]:
    return [[node.name, node.type, node.sources, node.reads] for node in outline]


def read_outline(rows: list[list[Any]] | None) -> Outline:
    """The outline in a saved graph; empty if it has none."""
    return tuple(OutlineNode(name, kind, tuple(sources), tuple(reads)) for name, kind, sources, reads, *_ in rows or ())
