"""The cache of compiled code: one folder for each distinct content, published by an atomic rename."""

import errno
import hashlib
import json
import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from hidet_core.cache.eviction import LAYOUT, MANIFEST, discard, prune, temporary_path
from hidet_core.cache.locks import Hold, hold
from hidet_core.errors import BuildError
from hidet_core.plugin.option import get_cache_dir, get_cache_limit

# Callers read an entry just after they get it, so the latest few are held against pruning by any process.
_in_use: deque[Hold] = deque(maxlen=16)

# For each cache and limit, the bytes that this process may add before it measures the cache again.
_allowance: dict[tuple[Path, int], int] = {}
_MEASUREMENTS_PER_LIMIT = 32


def _checksums(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.iterdir() if path.name != MANIFEST)
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def _is_whole(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / MANIFEST).read_text()) == _checksums(folder))
    except (OSError, ValueError):
        return False


def _take(entry: Path) -> bool:
    """Hold the entry and mark it as used, if it is there and whole."""
    if (held := hold(entry)) is None or not _is_whole(entry):
        return False
    _in_use.append(held)
    with suppress(OSError):  # a read-only cache still serves what it has
        os.utime(entry)
    return True


def _publish(temporary: Path, held: Hold, entry: Path) -> None:
    while True:
        try:
            temporary.rename(entry)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            if _take(entry):  # another process has published the same content
                return
            if (other := hold(entry)) and not _is_whole(entry):
                discard(entry)
            elif not other and entry.exists() and not os.access(entry, os.R_OK):
                raise
            time.sleep(0.01)  # another process may be removing it
        else:
            _in_use.append(held)
            return


def _build(entry: Path, fill: Callable[[Path], object]) -> int:
    """Gives the bytes that were written."""
    held = None
    while held is None:  # until it is held, a temporary folder looks abandoned and may be swept
        (temporary := temporary_path(entry.parent)).mkdir(parents=True)
        held = hold(temporary)
    try:
        fill(temporary)
        (temporary / MANIFEST).write_text(json.dumps(_checksums(temporary), indent=1))
        nbytes = sum(file.stat().st_size for file in temporary.iterdir())
        _publish(temporary, held, entry)
        return nbytes
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _keep_to_limit(root: Path, added: int) -> None:
    limit = get_cache_limit()
    if (allowance := _allowance.get((root, limit), 0) - added) < 0:
        with suppress(OSError):  # in a shared cache, some entries may be another user's
            _, kept = prune(root, limit)
            allowance = min(limit - sum(entry.nbytes for entry in kept), limit // _MEASUREMENTS_PER_LIMIT)
    _allowance[root, limit] = allowance


def release_entries() -> None:
    """Let go of the entries that this process has used, so that it can remove them."""
    _in_use.clear()


def _entry(kind: str, key: Sequence[str]) -> Path:
    return Path(get_cache_dir()) / LAYOUT / kind / hashlib.sha256(json.dumps(list(key)).encode()).hexdigest()[:32]


def find_cached(kind: str, key: Sequence[str]) -> Path | None:
    """The folder that `cached` has made for `key`, if it is still there."""
    entry = _entry(kind, key)
    return entry if os.path.isdir(entry) and _take(entry) else None


def cached(kind: str, key: Sequence[str], fill: Callable[[Path], object]) -> Path:
    """The folder for `key`, which must hold everything that decides its content. Read it soon: old entries are pruned.

    On a miss, `fill` writes the files into an empty folder. An entry that fails its checksums is a miss.
    """
    root, entry = Path(get_cache_dir()), _entry(kind, key)
    try:
        if not _take(entry):
            _keep_to_limit(root, _build(entry, fill))
    except OSError as error:
        raise BuildError(
            f"cannot write to the kernel cache in {root}: {error.strerror or error}; "
            "make room there, or point HIDET_CACHE_DIR at a writable folder"
        ) from error
    return entry
