"""Time hidet beside its peers, each in its own process, after checking that their outputs agree."""

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from benchmarks.engines import ENGINES, HIDET, ONNXRUNTIME
from benchmarks.models import MODELS, from_file
from benchmarks.program import add_timing_options, run_program
from benchmarks.race import Settings, race
from benchmarks.report import as_json, as_text, heading


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    if not (parts := re.fullmatch(r"(.+)=(\d+(?:x\d+)*)", text)):
        raise ArgumentTypeError(f"expected NAME=1x128, not {text!r}")
    return parts[1], tuple(map(int, parts[2].split("x")))


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "models", metavar="MODEL", nargs="*", default=list(MODELS), help=f"{', '.join(MODELS)} (all), or a .onnx file"
    )
    add_timing_options(parser)
    parser.add_argument(
        "--shape", metavar="NAME=1x128", type=_shape, action="append", default=[], help="of an input of a .onnx file"
    )
    parser.add_argument("--kernels", action="store_true", help="also time each of hidet's kernels")
    parser.add_argument("--json", action="store_true", help="write JSON, with every round, to standard output")
    arguments = parser.parse_args()
    for name in arguments.models:
        if name not in MODELS and not Path(name).is_file():
            parser.error(f"{name!r} is neither a file nor one of: {', '.join(MODELS)}")
    if arguments.shape and all(name in MODELS for name in arguments.models):
        parser.error("--shape applies only to a .onnx file")

    settings = Settings(
        threads=arguments.threads, rounds=arguments.rounds, seconds=arguments.seconds, kernels=arguments.kernels
    )
    engines = list(dict.fromkeys([HIDET, ONNXRUNTIME, *ENGINES.values()]))
    text = sys.stderr if arguments.json else sys.stdout
    print(heading(settings), file=text, flush=True)
    results = []
    for name in arguments.models:
        model = MODELS.get(name) or from_file(Path(name), dict(arguments.shape))
        for result in race(model.name, model.locate(), model.cases(1), engines, settings):
            print(f"\n{as_text(result)}", file=text, flush=True)
            results.append(result)
    if arguments.json:
        print(as_json(results, settings))


if __name__ == "__main__":
    run_program(main)
