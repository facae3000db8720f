"""Text encoders in fewer bits: their speed, or with --text what that costs their sentence embeddings."""

import statistics
import sys
import tempfile
from argparse import ArgumentParser
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from attrs import evolve, frozen
from numpy.typing import NDArray
from tokenizers import Tokenizer

from benchmarks.comparison import Ratio, Settings, time_rounds
from benchmarks.engines import HIDET, ONNXRUNTIME, Arrays, Engine, Job, Session
from benchmarks.errors import BenchmarkError
from benchmarks.models import MINILM, MODELS, Case, Model, fetch, tokens
from benchmarks.narrow_engines import IN_GROUPS, NARROW_WEIGHTS, ONNXRUNTIME_DYNAMIC, PER_TOKEN
from benchmarks.program import add_timing_options, at_least, run_program
from benchmarks.report import as_json, duration, heading, spread
from benchmarks.rounds import medians, started
from benchmarks.texts import sentences

_SENTENCES = 100
# No rounding takes an embedding this far from float32's: an engine below it is broken, and is not timed.
_LEAST_COSINE = 0.8


@frozen
class Experiment:
    """`engines` run `model`, and are compared with the first of them. `original` is that model in float32."""

    model: Model
    original: Model
    engines: Sequence[Engine]


_FILE = evolve(MINILM, locate=partial(fetch, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
_ENCODERS = MINILM, MODELS["bert"]
EXPERIMENTS = {
    "minilm-file": Experiment(_FILE, MINILM, [ONNXRUNTIME, HIDET]),
    **{f"{m.name}-dynamic": Experiment(m, m, [ONNXRUNTIME_DYNAMIC, PER_TOKEN, IN_GROUPS]) for m in _ENCODERS},
    **{f"{m.name}-weights": Experiment(m, m, [HIDET, *NARROW_WEIGHTS]) for m in _ENCODERS},
}


@frozen
class Speed:
    experiment: str
    engine: str
    median_ms: float
    rounds_ms: list[float]
    ratio: Ratio


@frozen
class Likeness:
    """The cosines of an engine's sentence embeddings to those of float32."""

    experiment: str
    engine: str
    mean: float
    lowest: float


def embedding(outputs: Arrays) -> NDArray[Any]:
    """The mean over the tokens of one sentence, at length 1."""
    mean: NDArray[Any] = outputs["last_hidden_state"][0].mean(0, dtype=np.float64)
    return mean / np.hypot.reduce(mean)  # type: ignore[no-any-return]


def speeds(name: str, case: Case, original: Case, engines: Sequence[Engine], settings: Settings) -> list[Speed]:
    with started(original, [ONNXRUNTIME], settings) as (reference,):
        wanted = embedding(reference.ask("run", case.feeds))
    with started(case, engines, settings) as workers:
        for worker in workers:
            if not (cosine := embedding(worker.ask("run", case.feeds)) @ wanted) >= _LEAST_COSINE:
                raise BenchmarkError(f"{worker.engine.name} has a cosine of {cosine:.3f} to float32 on {case}")
        rounds = time_rounds(workers, case.feeds, settings)
    first = rounds[engines[0].name]
    return [Speed(name, each, ms, rounds[each], Ratio.of(rounds[each], first)) for each, ms in medians(rounds).items()]


def likenesses(name: str, experiment: Experiment, rows: Sequence[Sequence[int]], threads: int) -> list[Likeness]:
    """Each sentence is a run of its own, so that neither padding nor its neighbours change its scales."""

    def embed(session: Session) -> NDArray[Any]:
        return np.array([embedding(session.run(tokens([len(ids)]) | {"input_ids": np.array([ids])})) for ids in rows])

    with tempfile.TemporaryDirectory(prefix="hidet-benchmark-") as scratch:
        job = Job(experiment.model.locate(), threads, Path(scratch))
        wanted = embed(ONNXRUNTIME.load(experiment.original.locate(), threads, job.scratch))
        cosines = {engine.name: (embed(engine.setup(job)()) * wanted).sum(1) for engine in experiment.engines}
    return [Likeness(name, engine, statistics.fmean(own), float(own.min())) for engine, own in cosines.items()]


def _tokenized(text: Path) -> list[list[int]]:
    """MiniLM has the vocabulary of BERT."""
    tokenizer = Tokenizer.from_file(str(fetch("google-bert/bert-base-uncased", "tokenizer.json")))
    return [tokenizer.encode(sentence).ids for sentence in sentences(text, _SENTENCES)]


def as_text(results: Sequence[Speed | Likeness]) -> str:
    lines = [results[0].experiment]
    for result in results:
        if isinstance(result, Likeness):
            figures = f"mean cosine to float32 {result.mean:.5f}   lowest {result.lowest:.5f}"
        else:
            against = f"   {result.ratio.median:.2f}x {results[0].engine} {spread(result.ratio)}"
            figures = f"{duration(result.median_ms):>10}{'' if result is results[0] else against}"
        lines.append(f"  {result.engine:18}{figures}")
    return "\n".join(lines)


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.quantized", description=__doc__)
    add = parser.add_argument
    add("experiments", metavar="EXPERIMENT", nargs="*", help=f"{', '.join(EXPERIMENTS)} (all)")
    add("--text", type=Path, help=f"a book in plain text: measure accuracy on {_SENTENCES} of its sentences")
    add("--tokens", type=at_least(1), default=128, help="in each timed call (%(default)s)")
    add_timing_options(parser)
    add("--cache", metavar="FOLDER", type=Path, help="keep compiled kernels there, for the next run")
    add("--json", action="store_true", help="write JSON to standard output")
    given = parser.parse_args()
    if unknown := set(given.experiments) - EXPERIMENTS.keys():
        parser.error(f"{min(unknown)!r} is not one of: {', '.join(EXPERIMENTS)}")
    settings = Settings(threads=given.threads, rounds=given.rounds, seconds=given.seconds, cache=given.cache)

    text, rows = sys.stderr if given.json else sys.stdout, given.text and _tokenized(given.text)
    results: list[Speed | Likeness] = []
    print(f"{_SENTENCES} sentences of {given.text.name}" if rows else heading(settings), file=text, flush=True)
    for name in given.experiments or EXPERIMENTS:
        experiment = EXPERIMENTS[name]
        own: Sequence[Speed | Likeness]
        if rows:
            own = likenesses(name, experiment, rows, settings.threads)
        else:
            case = partial(Model.case, name=f"1x{given.tokens} tokens", feeds=tokens([given.tokens]))
            own = speeds(name, case(experiment.model), case(experiment.original), experiment.engines, settings)
        results += own
        print(f"\n{as_text(own)}", file=text, flush=True)
    if given.json:
        print(as_json(settings, results=results))


if __name__ == "__main__":
    run_program(main)
