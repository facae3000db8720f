"""Check hidet on this machine's first GPU, then time it beside cuBLAS, cuDNN, eager torch and inductor."""

import json
import statistics
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path

from attrs import asdict, fields_dict

from benchmarks.comparison import MIN_ROUNDS
from benchmarks.errors import BenchmarkError
from benchmarks.gpu.comparison import INDUCTOR, Outcome, Settings
from benchmarks.gpu.parts import PARTS, Worker, describe
from benchmarks.program import at_least, run_program

_JSON_VERSION = 1


def _parse() -> tuple[Namespace, list[tuple[str, str]]]:
    listing = " ".join(f"{part}: {', '.join(cases)}." for part, cases in PARTS.items())
    parser, default = ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__, epilog=listing), Settings()
    add = parser.add_argument
    add("parts", metavar="PART[:CASE]", nargs="*", default=list(PARTS), help="what to run; all of it by default")
    add("--dtype", choices=["float16", "float32"], default=default.dtype, help="of the models (%(default)s)")
    add("--batch", type=at_least(1), default=default.batch, help="of the models (%(default)s)")
    add("--space", type=int, choices=range(3), default=default.space, help="hidet's search space (%(default)s)")
    add("--no-inductor", dest="inductor", action="store_false", help="leave out the peer that is slow to compile")
    add("--rounds", type=at_least(MIN_ROUNDS), default=default.rounds, help="the default, %(default)s, is the least")
    add("--seconds", type=float, default=default.seconds, help="of calls per engine and round (%(default)s)")
    add("--timeout", type=float, default=600, help="the seconds after which a case fails (%(default)s)")
    add("--tiny", action="store_true", help="small sizes, to try the program out; the times mean nothing")
    add("--json", metavar="FILE", type=Path, help="also write every round here, after each case")
    arguments = parser.parse_args()
    every = [(part, case) for part, cases in PARTS.items() for case in cases]
    for name in set(arguments.parts) - PARTS.keys() - {":".join(each) for each in every}:
        parser.error(f"there is no part or case {name!r}; --help lists them")
    return arguments, [each for each in every if {each[0], ":".join(each)} & set(arguments.parts)]


def _line(name: str, outcome: Outcome) -> str:
    if outcome.failure or outcome.skipped:
        return f"  {name:<18}" + (f"FAILED: {outcome.failure}" if outcome.failure else f"skipped: {outcome.skipped}")
    lines = [f"  {name:<18}ok" + ("" if outcome.error is None else f", error {outcome.error:.1e}, {outcome.shapes}")]
    for engine, rounds in outcome.rounds_ms.items():
        ms = statistics.median(rounds)
        lines.append(
            f"    {engine:<9}{ms:10.4f} ms" + (f"{outcome.flops / ms / 1e9:8.1f} TFLOP/s" if outcome.flops else "")
        )
        if ratio := outcome.ratios.get(engine):
            quartiles = f"{ratio.lower_quartile:.2f} to {ratio.upper_quartile:.2f}"
            lines[-1] += f"   hidet runs at {ratio.median:.2f} times this speed (quartiles {quartiles})"
    return "\n".join(lines)


def _summary(outcomes: Iterable[Outcome]) -> str:
    speeds = [outcome.ratios[INDUCTOR].median for outcome in outcomes if INDUCTOR in outcome.ratios]
    mean = f"Geometric mean over {len(speeds)} models: {statistics.geometric_mean(speeds or [1]):.2f}"
    return f"\n{mean} times inductor's speed" if speeds else ""


def main() -> None:
    (arguments, chosen), worker = _parse(), Worker()
    settings = Settings(**{name: getattr(arguments, name) for name in fields_dict(Settings)})
    outcomes: dict[str, Outcome] = {}
    try:
        machine = worker.call(arguments.timeout, describe, settings)
        print("{card}, {arch}; driver for CUDA {driver}; hidet {hidet}; torch {torch}".format(**machine))
        print("Tiny sizes: the times mean nothing" if settings.tiny else f"Medians of {settings.rounds} rounds")
        for number, (part, case) in enumerate(chosen):
            if not number or part != chosen[number - 1][0]:
                print(f"\n{part}, on {machine['card']}", flush=True)
            outcome = outcomes[f"{part}:{case}"] = worker.run(part, case, settings, arguments.timeout)
            print(_line(case, outcome), flush=True)
            if arguments.json:
                results = {name: asdict(each) for name, each in outcomes.items()}
                document = {"version": _JSON_VERSION, **machine, "settings": asdict(settings), "results": results}
                arguments.json.write_text(json.dumps(document, indent=1))
    finally:
        worker.end()
    print(_summary(outcomes.values()), flush=True)
    if failed := [name for name, outcome in outcomes.items() if outcome.failure]:
        raise BenchmarkError(f"{len(failed)} of {len(outcomes)} cases failed: {' '.join(failed)}")


if __name__ == "__main__":
    run_program(main)
