"""The perplexity of the chat example's models on a text, at each precision."""

import math
from argparse import ArgumentParser
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

import hidet
from benchmarks.errors import BenchmarkError
from benchmarks.generators import CHECKPOINTS, checkpoint
from benchmarks.program import at_least, run_program
from benchmarks.texts import paragraphs
from examples.chat.build import PRECISIONS, context_for
from examples.chat.models import Decoder, load_decoder
from hidet import ops
from hidet_core import recording


def windows_of(text: Path, folder: Path, count: int, length: int) -> NDArray[np.int64]:
    """Rows of `length` + 1 tokens, so that together they predict at least `count` tokens, each once."""
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode("\n\n".join(paragraphs(text))).ids
    if len(ids) <= (needed := -(-count // length) * length):
        raise BenchmarkError(f"{text} has {len(ids)} tokens of prose, and more than {needed} are needed")
    return np.array([ids[start : start + length + 1] for start in range(0, needed, length)], np.int64)


def perplexity(model: Decoder, precision: str, windows: NDArray[np.int64]) -> float:
    """Each window starts with empty caches."""
    window, length = hidet.symbol(windows.shape[1:], "int64"), windows.shape[1] - 1
    with recording():
        caches = [ops.full([2, model.kv_heads, length, model.head_dim], 0.0) for _ in range(model.layers)]
        logits = model.logits(model.hidden(window[:-1], ops.arange(length, dtype="int64"), caches))
        likelihoods = ops.gather_elements(ops.logsoftmax(logits, 1), window[1:].unsqueeze(1), 1)
    with context_for(precision):
        score = hidet.compile(hidet.trace_from(likelihoods, window))
    return math.exp(-np.mean([score(row).numpy() for row in windows], dtype=np.float64))


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="a book in plain text")
    add("models", metavar="MODEL", nargs="*", help=f"{', '.join(CHECKPOINTS)} (both), or a checkpoint's folder")
    add("--precision", choices=PRECISIONS[1:], action="append", help="beside float32; repeat it (int8 and int4)")
    add("--tokens", type=at_least(1), default=4096, help="to predict (%(default)s)")
    add("--window", type=at_least(1), default=512, help="the most tokens of context (%(default)s)")
    given = parser.parse_args()
    for name in given.models or CHECKPOINTS:
        windows = windows_of(given.text, folder := checkpoint(name), given.tokens, given.window)
        with recording():
            model = load_decoder(folder)
        if given.window > model.positions:
            raise BenchmarkError(f"{name} has {model.positions} positions, which is less than the window")
        wide = perplexity(model, "float32", windows)
        print(f"{name}, {windows[:, 1:].size} tokens in windows of {given.window}\n  float32  {wide:8.3f}", flush=True)
        for precision in given.precision or ["int8", "int4"]:
            narrow = perplexity(model, precision, windows)
            print(f"  {precision:9}{narrow:8.3f}  {narrow / wide - 1:+.2%}", flush=True)


if __name__ == "__main__":
    run_program(main)
