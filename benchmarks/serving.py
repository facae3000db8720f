"""Throughput and latency when many threads call one loaded model, beside those of a single caller."""

import statistics
import sys
from argparse import ArgumentParser
from collections.abc import Sequence

import numpy as np
from attrs import frozen

from benchmarks.comparison import Ratio, Settings, line_up
from benchmarks.engines import HIDET, ONNXRUNTIME, Engine
from benchmarks.models import MINILM, Case, tokens
from benchmarks.program import add_timing_options, at_least, run_program
from benchmarks.report import as_json, duration, heading, spread
from benchmarks.worker import Burst, Worker
from hidet_tuning import interleaved


@frozen
class Load:
    """One number of callers. The percentiles are over the calls of all rounds."""

    callers: int
    calls: int
    rounds_per_second: list[float]
    p50_ms: float
    p99_ms: float

    @staticmethod
    def of(bursts: Sequence[Burst]) -> "Load":
        latencies = [ms for burst in bursts for ms in burst.latencies_ms]
        rates = [len(burst.latencies_ms) / burst.seconds for burst in bursts]
        return Load(len(bursts[0].outputs), len(latencies), rates, *map(float, np.percentile(latencies, [50, 99])))


@frozen
class Service:
    """`scaling` is the crowd's throughput over the single caller's, within each round."""

    engine: str
    alone: Load
    crowd: Load
    scaling: Ratio


def serve(case: Case, engines: Sequence[Engine], callers: int, settings: Settings) -> list[Service]:
    with line_up(case, engines, settings) as field:

        def burst(subject: tuple[Worker, int]) -> Burst:
            worker, count = subject
            done: Burst = worker.ask("burst", case.feeds, count, settings.seconds)
            for outputs in done.outputs:
                field.check(worker, outputs)
            return done

        bursts = interleaved(burst, [(worker, n) for worker in field.workers for n in (1, callers)], settings.rounds)
    services, loads = [], list(map(Load.of, bursts))
    for worker, alone, crowd in zip(field.workers, loads[::2], loads[1::2], strict=True):
        scaling = Ratio.of(alone.rounds_per_second, crowd.rounds_per_second)
        services.append(Service(worker.engine.name, alone, crowd, scaling))
    return services


def as_text(service: Service) -> str:
    lines = [service.engine]
    for load in service.alone, service.crowd:
        lines.append(
            f"  {load.callers:2} calling {statistics.median(load.rounds_per_second):8.1f} calls/s   "
            f"p50 {duration(load.p50_ms):>10}   p99 {duration(load.p99_ms):>10}   of {load.calls} calls"
        )
    ratio = f"{service.scaling.median:.2f} times one caller's throughput {spread(service.scaling)}"
    return "\n".join([*lines, f"  {service.crowd.callers} callers get {ratio}"])


def main() -> None:
    parser = ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    add_timing_options(parser, seconds=0.4)
    parser.add_argument("--callers", type=at_least(2), default=8, help="threads that call at once (%(default)s)")
    parser.add_argument("--tokens", type=at_least(1), default=128, help="in each call of MiniLM (%(default)s)")
    parser.add_argument("--json", action="store_true", help="write JSON to standard output")
    arguments = parser.parse_args()
    settings = Settings(threads=arguments.threads, rounds=arguments.rounds, seconds=arguments.seconds)

    case = MINILM.case(f"1x{arguments.tokens} tokens", tokens([arguments.tokens]))
    services = serve(case, [HIDET, ONNXRUNTIME], arguments.callers, settings)
    text = "\n\n".join([f"{heading(settings)}\n{case}", *map(as_text, services)])
    print(text, file=sys.stderr if arguments.json else sys.stdout)
    if arguments.json:
        print(as_json(settings, case=str(case), services=services))


if __name__ == "__main__":
    run_program(main)
