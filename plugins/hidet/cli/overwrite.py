"""No command writes over a file that it has read.

Only a frontend knows which files a model refers to, and only a plugin knows what its command reads. So this does not
ask them: it watches Python's audit events, which every `open` and rename raises. Files are compared by inode, so that
symbolic and hard links make no difference. It guards the files that the command line names, and those directly inside
the folders that it names; the kernel cache rewrites its own files as it likes.
"""

import os
import stat
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from attrs import Factory, define

from hidet_core import HidetValueError
from hidet_core.runtime import check_writable

Inode: TypeAlias = tuple[int, int]


class _Refusal(BaseException):
    """It passes the handlers around an `open`, which would take it for a damaged file."""


def _inode(path: Any) -> Inode | None:
    with suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return status.st_dev, status.st_ino
    return None


@define
class _Watch:
    """`read` and `written` have the name under which each file was first used."""

    guarded: set[Inode | None] = Factory(set)
    read: dict[Inode, str] = Factory(dict)
    written: dict[Inode, str] = Factory(dict)

    def guard(self, arguments: Namespace) -> None:
        values = [value for each in vars(arguments).values() for value in (each if isinstance(each, list) else [each])]
        for path in (value for value in values if isinstance(value, str | Path)):
            self.guarded.add(_inode(path))
            with suppress(OSError, ValueError):
                self.guarded.update(map(_inode, Path(path).iterdir()))

    def note(self, path: Any, uses: dict[Inode, str]) -> None:
        if not isinstance(path, int) and (inode := _inode(path)):
            uses.setdefault(inode, os.fsdecode(path))
            if inode in self.guarded and inode in self.read and inode in self.written:
                source = self.read[inode]
                raise _Refusal(f"writing {self.written[inode]} would overwrite the input {source}; name another file")


_watches: list[_Watch] = []  # not a context variable, since a command may read and write on other threads


def _audit(event: str, args: tuple[Any, ...]) -> None:
    for watch in _watches:
        if event == "open":
            watch.note(args[0], watch.written if args[2] & (os.O_WRONLY | os.O_RDWR) else watch.read)
        elif event == "os.rename":
            watch.note(args[1], watch.written)


@cache
def _install() -> None:
    sys.addaudithook(_audit)  # Python cannot remove one


@contextmanager
def watching_files() -> Iterator[_Watch]:
    """Around a whole command, since the configuration may be read before the arguments are known."""
    _install()
    _watches.append(watch := _Watch())
    try:
        yield watch
    except _Refusal as refusal:
        raise HidetValueError(str(refusal)) from None
    finally:
        _watches.remove(watch)


def will_write(path: Path) -> None:
    """Announce an output, so that a bad one is refused before a long build and not after it."""
    check_writable(path)
    for watch in _watches:
        watch.note(path, watch.written)
