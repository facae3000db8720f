"""Keep Python's garbage collector from walking the whole heap while a graph grows.

A graph is many small objects that all stay alive, so such a walk frees little, and once they outgrow the processor's
caches it took nearly half the time of a pass. Young objects are still collected.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**31 - 1
_usual = gc.get_threshold()[2]


def _restore() -> None:
    young, middle, oldest = gc.get_threshold()
    if oldest == _NEVER:
        gc.set_threshold(young, middle, _usual)


os.register_at_fork(after_in_child=_restore)


@contextmanager
def no_full_collections() -> Iterator[None]:
    """The setting is the process's, so of blocks that overlap, in any threads, the first to begin decides."""
    global _usual
    young, middle, oldest = gc.get_threshold()
    if oldest == _NEVER:
        yield
        return
    _usual = oldest
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        _restore()
