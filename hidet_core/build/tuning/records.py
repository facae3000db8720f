"""Results as files in the cache: one each, named by all that decides it. To merge two folders is to copy files."""

import fcntl
import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from attrs import asdict, frozen

from hidet_core.build.tuning.trial import Result
from hidet_core.errors import BuildError, HidetValueError
from hidet_core.plugin.option import get_cache_dir
from hidet_core.runtime.replace import replacing

_HEAD = {"format": "hidet-core", "kind": "tuning record", "version": 1}


@frozen
class Record:
    """`cost` is the seconds that it took to get `result`, generating and compiling included."""

    result: Result
    cost: float


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _folder() -> Path:
    return Path(get_cache_dir(), "tuning")


def _path(key: Mapping[str, Any]) -> Path:
    return _folder() / f"{digest([_HEAD, key])[:32]}.json"


def _unwritable(reason: object) -> BuildError:
    return BuildError(
        f"cannot keep tuning records in {_folder()}: {reason}; "
        "make room there, or point HIDET_CACHE_DIR at a writable folder"
    )


def read_record(key: Mapping[str, Any]) -> Record | None:
    """None if there is none, or it is damaged."""
    try:
        document = json.loads(_path(key).read_bytes())
        if document.pop("sha256") == digest(document) and digest(document["key"]) == digest(key):
            return Record(Result(**document["result"]), document["cost"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        pass
    return None


def write_record(key: Mapping[str, Any], about: str, record: Record) -> None:
    """Call it inside `measuring`. `about` is for people."""
    document = {**_HEAD, "about": about, "key": key, **asdict(record)}
    try:
        with replacing(_path(key)) as file:
            file.write(json.dumps(document | {"sha256": digest(document)}, indent=1).encode())
    except HidetValueError as error:
        raise _unwritable(error) from None


@contextmanager
def measuring() -> Iterator[None]:
    """Threads and processes that share the cache take turns here. The lock ends with its holder."""
    try:
        _folder().mkdir(parents=True, exist_ok=True)
        lock = (_folder() / ".lock").open("ab")
    except OSError as error:
        raise _unwritable(error.strerror or error) from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a forked child would keep it otherwise
