"""What lies in the cache, and how it is removed.

    v1/KIND/0123...cdef/checksums.json      an entry; its folder's time is that of its last use
    v1/KIND/.draft-xxxxxxxx/                an entry on its way in or out

The cache's folder may be anybody's, so nothing is counted or removed that does not have exactly this form.
"""

import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from attrs import frozen

from hidet_core.cache.locks import hold

LAYOUT = "v1"
MANIFEST = "checksums.json"

_ENTRY = re.compile(r"[0-9a-f]{32}")
_TEMPORARY = re.compile(r"\.draft-[0-9a-z_]{8}")
_DIGEST = re.compile(r"[0-9a-f]{64}")


@frozen
class Entry:
    path: Path
    kind: str
    nbytes: int
    last_used: float
    is_temporary: bool


def temporary_path(kind: Path) -> Path:
    return kind / f".draft-{os.urandom(4).hex()}"


def _subfolders(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as children:
            return [Path(child) for child in children if child.is_dir(follow_symlinks=False)]
    except OSError:
        return []


def _has_manifest(folder: Path) -> bool:
    digests = json.loads((folder / MANIFEST).read_bytes())
    return isinstance(digests, dict) and all(_DIGEST.fullmatch(str(digest)) for digest in digests.values())


def entries(root: Path) -> list[Entry]:
    """Least recently used first."""
    found = []
    for kind in _subfolders(root / LAYOUT):
        for folder in _subfolders(kind):
            with suppress(OSError, ValueError):  # it is not ours, or another process has just moved it
                is_temporary = bool(_TEMPORARY.fullmatch(folder.name))
                if is_temporary or (_ENTRY.fullmatch(folder.name) and _has_manifest(folder)):
                    files = [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]
                    nbytes = sum(os.lstat(file).st_size for file in files)
                    found.append(Entry(folder, kind.name, nbytes, folder.stat().st_mtime, is_temporary))
    return sorted(found, key=lambda entry: entry.last_used)


def discard(folder: Path) -> None:
    """Readers see all of the folder or none of it, and what a kill leaves of it is swept up later."""
    with suppress(FileNotFoundError):
        shutil.rmtree(folder.rename(temporary_path(folder.parent)), ignore_errors=True)


def prune(root: Path, limit: int) -> tuple[list[Entry], list[Entry]]:
    """Remove abandoned temporary folders, then the least recently used entries until the rest fit.

    Whatever a living process holds is kept. Gives (removed, kept).
    """
    found = sorted(entries(root), key=lambda entry: not entry.is_temporary)
    total = sum(entry.nbytes for entry in found)
    removed, kept = [], []
    for entry in found:
        if (entry.is_temporary or total > limit) and (held := hold(entry.path, alone=True)):
            discard(entry.path)
            held.release()
            removed.append(entry)
            total -= entry.nbytes
        else:
            kept.append(entry)
    return removed, kept
