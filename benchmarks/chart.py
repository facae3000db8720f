"""Draw the results of `python -m benchmarks --json` as an SVG bar chart, on standard output."""

import json
import math
from argparse import ArgumentParser
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

from benchmarks.comparison import BETTER_PEER, Ratio, better_peer
from benchmarks.engines import PEERS
from benchmarks.errors import BenchmarkError
from benchmarks.models import HELD_OUT, ONE_OPERATOR
from benchmarks.program import run_program
from benchmarks.report import FORMAT, duration, suite_share

_TITLES = {
    "resnet18": "ResNet-18",
    "resnet50": "ResNet-50",
    "mobilenetv2": "MobileNetV2",
    "minilm": "MiniLM-L6",
    "bert": "BERT-base",
    "vit": "ViT-base",
    "gpt2": "GPT-2",
    "dinov2": "DINOv2-small",
    "whisper": "Whisper-tiny encoder",
    "openvino": "OpenVINO",
}

# There is no background, so each colour is a middle tone that shows on white and on near-black alike.
_INK, _ACCENT, _PEER_COLOURS = "#737e8b", "#2f81f7", ("#a5aeb8", "#5f6975")
_WIDTH, _LEFT, _RIGHT, _TOP = 780, 190, 130, 92
_BAR, _ROW = 12, 54
_TIMES = "\N{MULTIPLICATION SIGN}"


def _text(x: float, y: float, words: str, size: int = 12, style: str = "", fill: str = _INK) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}" fill="{fill}" {style}>{escape(words)}</text>'


def _bar(x: float, y: float, width: float, fill: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{_BAR - 1}" rx="2" fill="{fill}"/>'


def _speeds(result: Any) -> dict[str, tuple[float, float]]:
    """The subject and the peers: the speed of each over the better peer's, and its milliseconds."""
    timings = {timing["engine"]: timing for timing in result["timings"]}
    if not (best := better_peer({name: timing["rounds_ms"] for name, timing in timings.items()})):
        raise BenchmarkError(f"the chart needs a run with {' and '.join(PEERS)}")
    names = next(iter(timings)), *PEERS
    return {name: (Ratio.of(timings[name]["rounds_ms"], best).median, timings[name]["median_ms"]) for name in names}


def _header(document: Any, colours: dict[str, str]) -> list[str]:
    settings = document["settings"]
    about = f"{document['processor']}, float32, threads: {settings['threads']}; medians of {settings['rounds']} rounds"
    parts = [
        _text(8, 22, "Speed relative to the better peer (longer is faster)", 16, 'font-weight="600"'),
        _text(8, 42, about),
    ]
    for index, (name, colour) in enumerate(colours.items()):
        x = _LEFT + 130 * index
        parts += [_bar(x, 61, 22, colour), _text(x + 28, 71, _TITLES.get(name, name), 13)]
    return parts


def draw(document: Any) -> str:
    results = [result for result in document["results"] if result["model"] != ONE_OPERATOR.name]
    if not results:
        raise BenchmarkError("there are no results to draw")
    rows = list(map(_speeds, results))
    colours = dict(zip(rows[0], (_ACCENT, *_PEER_COLOURS), strict=False))
    longest = math.ceil(4 * max(speed for row in rows for speed, _ in row.values())) / 4
    unit, bottom = (_WIDTH - _LEFT - _RIGHT) / longest, _TOP + _ROW * len(rows) - 10

    parts = _header(document, colours)
    for index, (result, row) in enumerate(zip(results, rows, strict=True)):
        top = _TOP + _ROW * index
        case = result["case"] + (", held out" if any(result["model"] == model.name for model in HELD_OUT) else "")
        title = _TITLES.get(result["model"], result["model"])
        parts.append(_text(_LEFT - 12, top + 15, title, 13, 'text-anchor="end" font-weight="600"'))
        parts.append(_text(_LEFT - 12, top + 31, case, 11, 'text-anchor="end"'))
        for place, (name, (speed, ms)) in enumerate(row.items()):
            y = top + (_BAR + 1) * place
            parts += [_bar(_LEFT, y, unit * speed, colours[name])]
            parts += [_text(_WIDTH - 8, y + 10, duration(ms), 11, 'text-anchor="end"', _INK if place else _ACCENT)]
            if not place:
                x = _LEFT + unit * max(speed, 1) + 7
                parts.append(_text(x, y + 10, f"{speed:.2f}{_TIMES}", 13, 'font-weight="600"', _ACCENT))
    x = _LEFT + unit
    parts.append(f'<path d="M{x:.1f} {_TOP - 8}V{bottom}" stroke="{_INK}" stroke-dasharray="3 3"/>')
    parts.append(_text(x, bottom + 14, BETTER_PEER, 11, 'text-anchor="middle"'))
    for mean in document["suite"]:
        if mean["against"] == BETTER_PEER:
            words = f"Geometric mean of {suite_share(mean['cases'])}: {mean['geometric_mean']:.2f}{_TIMES}"
            parts.append(_text(_LEFT, bottom + 40, words, 13, 'font-weight="600"', _ACCENT))
    size = f'width="{_WIDTH}" height="{bottom + 52}" viewBox="0 0 {_WIDTH} {bottom + 52}"'
    font = 'font-family="system-ui, Segoe UI, Helvetica, Arial, sans-serif"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *parts, "</svg>"])


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", metavar="RESULTS.json", type=Path)
    path = parser.parse_args().results
    try:
        document = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise BenchmarkError(f"cannot read {path}: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT or "results" not in document:
        raise BenchmarkError(f"{path} is not from this version of `python -m benchmarks --json`")
    print(draw(document).encode("ascii", "xmlcharrefreplace").decode())


if __name__ == "__main__":
    run_program(main)
