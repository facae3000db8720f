"""Locks that survive a fork. The thread that held one does not exist in the child, and could never release it."""

import os
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def fork_safe_lock() -> "threading.RLock":
    """A re-entrant lock, which is free in a forked child if another thread held it."""
    _locks.add(lock := threading.RLock())
    return lock


def _release_in_child() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # as `logging` does with its own


os.register_at_fork(after_in_child=_release_in_child)
