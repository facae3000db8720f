"""Locks on the cache's folders. The system drops one when its process ends, however it ends."""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

# Where the file system has no locks, a folder that nobody has touched for this long is taken to be free.
_IDLE_SECONDS = 6 * 3600


class Hold:
    """A lock on a folder, which follows it through a rename, and lasts until `release` or until this object goes."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor: int | None = descriptor

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):  # a daemon may have closed every descriptor
                os.close(descriptor)

    __del__ = release


def hold(folder: Path, *, alone: bool = False) -> Hold | None:
    """Users of a folder share it, and whoever removes it needs it `alone`. None if it is taken, or gone."""
    try:
        held = Hold(descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        return None
    except OSError:
        if alone and time.time() - os.fstat(descriptor).st_mtime < _IDLE_SECONDS:
            return None
    try:
        return held if os.path.samestat(os.fstat(descriptor), folder.stat()) else None
    except FileNotFoundError:  # it was removed between the opening and the locking
        return None
