"""Results as text and as JSON."""

import json
import platform
from collections.abc import Sequence
from pathlib import Path

from attrs import asdict

from benchmarks.race import Result, Settings, Timing


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def heading(settings: Settings) -> str:
    return f"{processor()}; threads: {settings.threads}; medians over {settings.rounds} interleaved rounds"


def _kernel_lines(timing: Timing) -> list[str]:
    total = sum(kernel.ms for kernel in timing.kernels)
    lines = [f"  {timing.engine}'s {len(timing.kernels)} kernels, in order, take {total:.3f} ms:"]
    width = max(len(kernel.name) for kernel in timing.kernels)
    for kernel in timing.kernels:
        share, source = kernel.ms / total if total else 0.0, kernel.sources[0] if kernel.sources else ""
        lines.append(f"  {kernel.ms:9.3f} ms {share:6.1%}  {kernel.name:<{width}}  {kernel.provider:<14} {source}")
    return lines


def as_text(result: Result) -> str:
    lines = [f"{result.model}, {result.case}"]
    labels = [f"{timing.engine} {timing.version}" for timing in result.timings]
    for label, timing in zip(labels, result.timings, strict=True):
        error = "the reference" if timing.error is None else f"relative error {timing.error:.1e}"
        cold = f"cold start {timing.load_seconds:5.1f} s"
        lines.append(f"  {label:<{max(map(len, labels))}} {timing.median_ms:9.3f} ms   {cold}   {error}")
    for timing in result.timings:
        if ratio := timing.ratio:
            lines.append(
                f"  {result.timings[0].engine} runs at {ratio.median:.2f} times {timing.engine}'s speed (quartiles "
                f"{ratio.lower_quartile:.2f} to {ratio.upper_quartile:.2f}, "
                f"range {ratio.lowest:.2f} to {ratio.highest:.2f})"
            )
    lines += [line for timing in result.timings if timing.kernels for line in _kernel_lines(timing)]
    return "\n".join(lines)


def as_json(results: Sequence[Result], settings: Settings) -> str:
    document = {"processor": processor(), "settings": asdict(settings), "results": list(map(asdict, results))}
    return json.dumps(document, indent=1)
