"""A graph before and after fusion, as one SVG file.

Real models are deep and narrow, so each is drawn as a history is: a row for each node, in order, and beside the text a
lane for each value that is still needed. A kernel stands level with the operators that went into it.

    o     MatMul   /fc1/MatMul       o     matmul_add_relu
    o     Add      /fc1/Add          |
    o     Relu     /Relu             |
    |\\                               |\\
    | o   MatMul   /fc2/MatMul       | o   matmul
"""

import html
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from attrs import frozen

from hidet.cli.text import printable
from hidet_core.runtime import OutlineNode, Plan

Outline: TypeAlias = tuple[OutlineNode, ...]

_ROW, _LANE, _LETTER, _MARGIN, _TOP = 22, 12, 7.25, 16, 64
_ENDS = ("input", "output")
_LONGEST = (40, 60, 64)
_COLOURS = ("#0969da", "#bc4c00", "#1a7f37", "#8250df", "#bf3989", "#0a7b83", "#9a6700", "#cf222e")
_STYLE = (
    "text{font:12px 'DejaVu Sans Mono',Menlo,Consolas,monospace;fill:#1f2328}.name{font-weight:bold}"
    ".type{fill:#59636e}.nodes{fill:#0550ae}.title{font-size:15px;font-weight:bold}path{fill:none;stroke-width:1.5}"
)


def kernel_outline(plan: Plan) -> Outline:
    inputs, outputs = plan.signature.inputs, plan.signature.outputs
    nodes = [OutlineNode("input", f"{x.dtype}{list(x.shape)}", (x.name,), ()) for x in inputs]
    writers = {buffer: buffer for buffer in range(len(inputs))}
    for step in plan.steps:
        reads = tuple(writers[buffer] for buffer in step.buffers[: len(step.inputs)] if buffer in writers)
        writers |= dict.fromkeys(step.buffers[len(step.inputs) :], len(nodes))
        nodes.append(
            OutlineNode(step.name, ", ".join(f"{y.dtype}{list(y.shape)}" for y in step.outputs), step.sources, reads)
        )
    for position, y in enumerate(outputs):
        writer = writers.get(len(inputs) + position, plan.donated.get(position))
        nodes.append(OutlineNode("output", f"{y.dtype}{list(y.shape)}", (y.name,), () if writer is None else (writer,)))
    return tuple(nodes)


def _bands(before: Outline, after: Outline) -> tuple[list[int], list[int]]:
    """For each node of each graph, the step that it stands level with."""
    holders: dict[str, list[int]] = {}
    for position, kernel in enumerate(after):
        for source in () if kernel.name in _ENDS else kernel.sources:
            holders.setdefault(source, []).append(position)

    def own(node: OutlineNode) -> int:
        def fit(position: int) -> tuple[bool, int, int]:
            kernel = after[position]
            named = node.name.lower() in kernel.name.replace("_", "")
            return named, len({*node.sources} & {*kernel.sources}), -position

        return max((position for source in node.sources for position in holders.get(source, ())), key=fit, default=-1)

    if not holders or not before:
        return [0] * len(before), [0] * len(after)
    operators = [-1 if node.name in _ENDS else own(node) for node in before]
    kernels = [-1 if node.name in _ENDS else position for position, node in enumerate(after)]
    return _settled(before, operators), _settled(after, kernels)


def _settled(nodes: Outline, wanted: list[int]) -> list[int]:
    """No node comes before what it reads; and one that only has readers, as an input does, comes with the first."""
    bands: list[int] = []
    for node, band in zip(nodes, wanted, strict=True):
        bands.append(max([band, *(bands[read] for read in node.reads)]))
    first: dict[int, int] = {}
    for position in reversed(range(len(nodes))):
        if bands[position] < 0:
            bands[position] = first.get(position, 0)
        for read in nodes[position].reads:
            first[read] = min(first.get(read, bands[position]), bands[position])
    return bands


def _lanes(nodes: Outline, rows: dict[int, int]) -> dict[int, int]:
    last = {read: position for position in rows for read in nodes[position].reads}
    lanes: dict[int, int] = {}
    busy: set[int] = set()
    for position in rows:
        freed = sorted(lanes[read] for read in nodes[position].reads if last[read] == position)
        busy -= {*freed}
        lanes[position] = freed[0] if freed else next(lane for lane in itertools.count() if lane not in busy)
        if position in last:
            busy.add(lanes[position])
    return lanes


def _cells(node: OutlineNode) -> list[str]:
    first = node.sources[0] if node.sources else ""
    texts = map(printable, (node.name, node.type, first + (f" +{len(node.sources) - 1}" if node.sources[1:] else "")))
    # Names in a model differ at their ends.
    return [
        text if len(text) <= n else f"{text[: n // 4]}…{text[n // 4 + 1 - n :]}"
        for text, n in zip(texts, _LONGEST, strict=True)
    ]


@frozen
class _Panel:
    """`rows` maps a node's position to its row, from top to bottom."""

    title: str
    nodes: Outline
    rows: dict[int, int]

    def draw(self, left: float) -> tuple[list[str], float]:
        """Its elements, and where they end."""
        lanes, cells = _lanes(self.nodes, self.rows), list(map(_cells, self.nodes))
        starts = [left + _LANE * (max(lanes.values(), default=0) + 1.5)]
        for column in zip(*cells, strict=True):
            starts.append(starts[-1] + _LETTER * (max(map(len, column)) + 2))
        edges, marks = [], [f'<text class="title" x="{left}" y="{_TOP - 24}">{self.title}</text>']
        for position, row in self.rows.items():
            node, x, y = self.nodes[position], left + _LANE * (lanes[position] + 0.5), _middle(row)
            for read in dict.fromkeys(node.reads):
                start, colour = left + _LANE * (lanes[read] + 0.5), _COLOURS[lanes[read] % len(_COLOURS)]
                turn = f"V{y - _ROW * 0.6:.0f}Q{start} {y} {x} {y}"
                edges.append(f'<path d="M{start} {_middle(self.rows[read])}{turn}" stroke="{colour}"/>')
            colour = _COLOURS[lanes[position] % len(_COLOURS)]
            fill = "#fff" if node.name in _ENDS else colour
            tip = "\n".join(html.escape(printable(line)) for line in (f"{node.name}: {node.type}", *node.sources))
            texts = "".join(
                f'<text class="{kind}" x="{start:.0f}" y="{y + 4}">{html.escape(text)}</text>'
                for kind, start, text in zip(("name", "type", "nodes"), starts, cells[position], strict=False)
            )
            marks.append(
                f'<g><title>{tip}</title><circle cx="{x}" cy="{y}" r="4" fill="{fill}" stroke="{colour}"/>{texts}</g>'
            )
        return edges + marks, max(starts[-1], left + 10 * len(self.title))


def _middle(row: int) -> int:
    return _TOP + _ROW * row + _ROW // 2


def _in_band(bands: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
    ordered = sorted(range(len(bands)), key=bands.__getitem__)
    return ((band, list(members)) for band, members in itertools.groupby(ordered, bands.__getitem__))


def picture(before: Outline, plan: Plan) -> str:
    """If `before` is empty, only the kernels are drawn."""
    after = kernel_outline(plan)
    left, right = (dict(_in_band(bands)) for bands in _bands(before, after))
    operators = sum(node.name not in _ENDS for node in before)
    panels = (
        _Panel(f"Before fusion: {operators} operators", before, {}),
        _Panel(f"After fusion: {len(plan.steps)} kernels", after, {}),
    )
    edges = [0]
    for band in sorted({*left, *right}):
        members = left.get(band, []), right.get(band, [])
        for panel, positions in zip(panels, members, strict=True):
            panel.rows.update(zip(positions, itertools.count(edges[-1])))
        edges.append(edges[-1] + max(map(len, members)))

    elements, width = list[str](), 0.0
    for panel in panels if before else panels[1:]:
        drawn, width = panel.draw(round(width) + _MARGIN)
        elements += drawn
    stripes = [
        f'<rect y="{_TOP + _ROW * top}" width="100%" height="{_ROW * (end - top)}" fill="#eef1f5"/>'
        for top, end in list(itertools.pairwise(edges))[::2]
    ]
    size = f'width="{round(width) + _MARGIN}" height="{_middle(edges[-1]) + _MARGIN}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size}><style>{_STYLE}</style>'
    return "\n".join([head, '<rect width="100%" height="100%" fill="#fff"/>', *stripes, *elements, "</svg>\n"])
