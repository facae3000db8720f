"""Weights that are read straight from a model's files, and that remember where they came from.

Nobody can change them, so a build need not copy them; and the cache can read them again without the frontend.
"""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import numpy.typing as npt

from hidet_core.errors import HidetMemoryError, HidetValueError
from hidet_core.tensor.tensor import Tensor

_opened: ContextVar[dict[str, object] | None] = ContextVar("hidet_files_read", default=None)


class _Pages(mmap.mmap):
    """Anonymous memory, which goes back to the system as soon as it is dropped."""

    path: str
    offset: int


def read_file_range(path: str | os.PathLike[str], offset: int, nbytes: int) -> npt.NDArray[np.uint8]:
    """A read-only copy of part of a file, which a later write to the file does not change."""
    path = os.path.abspath(path)
    if (opened := _opened.get()) is not None and path not in opened:
        opened[path] = file_version(path)
    try:
        pages = _Pages(-1, max(nbytes, 1), flags=mmap.MAP_PRIVATE)
    except OSError:
        raise HidetMemoryError(f"cannot allocate {nbytes:,} bytes to read from {path}") from None
    pages.path, pages.offset = path, offset
    with open(path, "rb") as file:
        file.seek(offset)
        if file.readinto(memoryview(pages)[:nbytes]) < nbytes:
            raise HidetValueError(f"{path} is truncated: it ends before byte {offset + nbytes}")
    return np.frombuffer(memoryview(pages).toreadonly(), np.uint8, nbytes)


def file_range(tensor: Tensor) -> tuple[str, int] | None:
    """The path and the offset of a tensor's bytes, if `read_file_range` read them."""
    assert tensor.storage is not None
    whole = tensor.storage.owner
    while isinstance(getattr(whole, "base", None), np.ndarray):
        whole = whole.base
    if not isinstance(pages := getattr(getattr(whole, "base", None), "obj", None), _Pages):
        return None
    return pages.path, pages.offset + tensor.storage.address - whole.ctypes.data


def file_version(path: str) -> object:
    """What changes when a file is written or replaced."""
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_ctime_ns


@contextmanager
def tracking_files(first: str) -> Iterator[dict[str, object]]:
    """Gives the `file_version` of `first`, and of each file as `read_file_range` first opened it inside the block."""
    token = _opened.set(opened := {first: file_version(first)})
    try:
        yield opened
    finally:
        _opened.reset(token)
