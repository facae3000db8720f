"""A progress bar for long builds. It appears only on a terminal, and only after a second."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_DELAY_SECONDS = 1.0


@contextmanager
def progress(description: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with the number of units just finished."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda done: None
        return
    from tqdm import tqdm  # noqa: PLC0415 - slow to load, and seldom needed

    with tqdm(desc=description, total=total, unit=f" {unit}", delay=_DELAY_SECONDS, leave=False) as bar:
        yield bar.update
