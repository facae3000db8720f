"""What the programs here share: their options, and how they end."""

import math
import signal
import sys
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from typing import NoReturn

from benchmarks.comparison import MIN_ROUNDS, Settings
from benchmarks.errors import BenchmarkError


def at_least(lowest: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < lowest:
            raise ArgumentTypeError(f"must be at least {lowest}")
        return int(text)

    return count


def _seconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ArgumentTypeError("must be a number of seconds")
    return float(text)


def add_timing_options(parser: ArgumentParser, seconds: float = Settings().seconds) -> None:
    default = Settings(seconds=seconds)
    parser.add_argument("--threads", type=at_least(1), default=default.threads, help="for each engine (%(default)s)")
    parser.add_argument(
        "--rounds", type=at_least(MIN_ROUNDS), default=default.rounds, help="the default, %(default)s, is the least"
    )
    parser.add_argument(
        "--seconds", type=_seconds, default=default.seconds, help="of calls per engine and round (%(default)s)"
    )


def run_program(main: Callable[[], None]) -> NoReturn:
    """Signals become exceptions, so that the workers are ended and their folders removed on the way out."""
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    sys.exit(0)
