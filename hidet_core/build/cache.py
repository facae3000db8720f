"""The cache of compiled code: one folder for each distinct content, published by an atomic rename."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from hidet_core.errors import BuildError
from hidet_core.plugin.option import get_cache_dir

_LAYOUT = "v1"
_MANIFEST = "checksums.json"


def _checksums(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.iterdir() if path.name != _MANIFEST)
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def _is_whole(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / _MANIFEST).read_text()) == _checksums(folder))
    except (OSError, ValueError):
        return False


def _publish(draft: Path, entry: Path) -> None:
    if entry.exists() and not _is_whole(entry):
        shutil.rmtree(entry, ignore_errors=True)
    try:
        draft.rename(entry)
    except OSError:
        if not _is_whole(entry):  # otherwise another process has published the same content
            raise


def cached(kind: str, key: Sequence[str], fill: Callable[[Path], object]) -> Path:
    """The folder for `key`, which must hold everything that decides its content.

    On a miss, `fill` writes the files into an empty folder. An entry that fails its checksums is a miss.
    """
    shelf = Path(get_cache_dir(), _LAYOUT, kind)
    entry = shelf / hashlib.sha256(json.dumps(list(key)).encode()).hexdigest()[:32]
    if _is_whole(entry):
        return entry
    try:
        shelf.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=shelf) as scratch:
            draft = Path(scratch, "entry")
            draft.mkdir()
            fill(draft)
            (draft / _MANIFEST).write_text(json.dumps(_checksums(draft), indent=1))
            _publish(draft, entry)
    except OSError as error:
        raise BuildError(
            f"cannot write to the kernel cache in {get_cache_dir()}: {error.strerror or error}; "
            "make room there, or point HIDET_CACHE_DIR at a writable folder"
        ) from error
    return entry
