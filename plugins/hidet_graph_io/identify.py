"""What a file is, whatever it is called."""

import json
import os
import zipfile
import zlib

from hidet_core import HidetValueError
from hidet_core.runtime import CUT_SHORT


def saved_kind(path: object) -> str | None:
    """What a file that we saved says it holds, unchecked. None for anything else; one too damaged to say raises."""
    if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            manifest = json.loads(archive.read("manifest.json"))
        return str(manifest["kind"]) if manifest["format"] == "hidet-core" else None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, LookupError, TypeError):
        if not _begins_as_ours(path):
            return None
    reason = "its manifest cannot be read" if zipfile.is_zipfile(path) else CUT_SHORT
    raise HidetValueError(f"{path} is damaged or has been altered: {reason}")


def _begins_as_ours(path: str | os.PathLike[str]) -> bool:
    """A saved file that has lost its manifest still begins with one of its own members."""
    try:
        with open(path, "rb") as file:
            head = file.read(64)
    except OSError:
        return False
    return head[:4] == b"PK\3\4" and head[30:].startswith((b"files/0-", b"tensors/0"))
