"""What a file is, whatever it is called."""

import json
import os
import zipfile
import zlib


def saved_kind(path: object) -> str | None:
    """What a file that we saved says it holds, unchecked. None for anything else."""
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read("manifest.json"))
        return str(manifest["kind"]) if manifest["format"] == "hidet-core" else None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, LookupError, TypeError):
        return _damaged_kind(path)


def _damaged_kind(path: str | os.PathLike[str]) -> str | None:
    """A saved file that has lost its manifest still begins with one of its own members."""
    try:
        with open(path, "rb") as file:
            head = file.read(64)
    except OSError:
        return None
    return "compiled graph" if head[:4] == b"PK\3\4" and head[30:].startswith((b"files/0-", b"tensors/0")) else None
