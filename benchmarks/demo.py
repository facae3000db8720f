"""Compile a sentence encoder, check it against onnxruntime, and time both."""

import tempfile
from argparse import ArgumentParser
from pathlib import Path

import onnx
from attrs import evolve

from benchmarks.comparison import TOLERANCE, Settings, benchmark
from benchmarks.engines import HIDET, ONNXRUNTIME
from benchmarks.errors import DownloadError
from benchmarks.models import MINILM, from_file, tokens
from benchmarks.program import add_timing_options, run_program
from benchmarks.report import as_text, heading
from benchmarks.small_transformer import VOCABULARY, small_transformer


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.demo", description=__doc__)
    add_timing_options(parser)
    arguments = parser.parse_args()
    settings = Settings(threads=arguments.threads, rounds=arguments.rounds, seconds=arguments.seconds)

    with tempfile.TemporaryDirectory(prefix="hidet-demo-") as scratch:
        try:
            name, path, feeds = "Xenova/all-MiniLM-L6-v2", MINILM.locate(), tokens([128])
        except DownloadError as error:
            print(f"Offline: {error}.\nA small transformer with random weights takes its place.")
            name, path, feeds = "a small transformer", Path(scratch, "model.onnx"), tokens([128], VOCABULARY)
            onnx.save(small_transformer(), path)
        print(f"Compiling {name} from a cold cache, then checking and timing it", flush=True)
        case = evolve(from_file(path, {}), name=name).case("128 tokens", feeds)
        result = benchmark(case, [HIDET, ONNXRUNTIME], settings)

    print(f"The outputs match onnxruntime's to within {TOLERANCE:.0e}.\n\n{heading(settings)}\n\n{as_text(result)}")


if __name__ == "__main__":
    run_program(main)
