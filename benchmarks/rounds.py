"""Interleaved rounds for engines that are not meant to agree to the last digits, as those of different precisions."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from benchmarks.comparison import Settings
from benchmarks.engines import Engine
from benchmarks.models import Case
from benchmarks.worker import Worker


@contextmanager
def started(case: Case, engines: Sequence[Engine], settings: Settings) -> Iterator[list[Worker]]:
    """Each engine in its own process, with the model loaded. The caller checks their answers."""
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(engine)) for engine in engines]
        for worker in workers:
            cache = worker.scratch if settings.cache is None else settings.cache.resolve() / worker.engine.name
            cache.mkdir(parents=True, exist_ok=True)
            worker.ask("start", worker.engine, case.job(settings.threads, cache), case.feeds)
        yield workers


def medians(rounds: Mapping[str, Sequence[float]]) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in rounds.items()}
