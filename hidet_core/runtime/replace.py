"""Replace a file in one step, so that a reader never sees half of it and a failure keeps the old one."""

import os
import stat
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import rmtree
from typing import BinaryIO, TypeAlias

from hidet_core.errors import HidetTypeError, HidetValueError

PathLike: TypeAlias = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """`path` as a `Path`, or an error that says why it is not one."""
    if not isinstance(path, str | os.PathLike):
        raise HidetTypeError(f"expected a path, not {type(path).__name__}")
    if "\0" in str(found := Path(path)):
        raise HidetValueError(f"the path {str(found)!r} holds a NUL character")
    return found


def temporary_folder(owner: object) -> Path:
    """A folder that lasts as long as `owner` does in this process. A forked child leaves it alone."""
    folder, maker = Path(tempfile.mkdtemp(prefix="hidet-")), os.getpid()
    weakref.finalize(owner, lambda: rmtree(folder, ignore_errors=True) if os.getpid() == maker else None)
    return folder


def check_writable(path: Path) -> None:
    """Refuse a hopeless destination, before time is spent on what is to go there."""
    if not os.path.isdir(path.parent):
        raise HidetValueError(f"cannot write {path}: there is no folder {path.parent}")
    if os.path.exists(path) and not path.is_file():  # a rename would put a file in the place of a device
        raise HidetValueError(f"cannot write {path}: it is not a regular file")


@contextmanager
def _writing(path: Path) -> Iterator[BinaryIO]:
    """A new file. Where the system allows, it gets its name only when it is whole, so a kill leaves nothing behind."""
    unnamed = None
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            unnamed = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    with open(path if unnamed is None else unnamed, "xb") as file:
        yield file
        if unnamed is not None:  # a descriptor makes Python call linkat, and an absolute path then ignores it
            os.link(f"/proc/self/fd/{unnamed}", path, src_dir_fd=unnamed)


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A new file, which takes the place and the permissions of `path` once the block has ended well."""
    check_writable(given := as_path(path))
    final = given.resolve()
    temporary = final.with_name(f".hidet-{os.urandom(8).hex()}.tmp")
    try:
        with _writing(temporary) as file:
            with suppress(FileNotFoundError):
                os.fchmod(file.fileno(), stat.S_IMODE(final.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(final)
    except OSError as error:
        raise HidetValueError(f"cannot write {given}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            temporary.unlink()
