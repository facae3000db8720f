"""Results as files in the cache: one each, named by all that decides it."""

import fcntl
import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from attrs import asdict, fields_dict, frozen

from hidet_core.errors import BuildError, HidetValueError
from hidet_core.plugin.option import get_cache_dir
from hidet_core.runtime.replace import replacing
from hidet_tuning.trial import Result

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


def record_of(document: Mapping[str, Any]) -> Record:
    """Fields that a later release has added are ignored."""
    result = Result(**{name: value for name, value in document["result"].items() if name in fields_dict(Result)})
    for seconds in result.seconds, result.default_seconds, document["cost"]:
        if type(seconds) not in (int, float) or not 0 <= seconds < math.inf:
            raise ValueError(f"a record has {seconds!r} for a number of seconds")
    return Record(result, document["cost"])


def _read(path: Path) -> dict[str, Any] | None:
    """None if there is none, or it is damaged."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        document: dict[str, Any] = json.loads(path.read_bytes())
        if document.pop("sha256") == digest(document) and _path(document["key"]) == path:
            record_of(document)
            return document
    return None


def read_record(key: Mapping[str, Any]) -> Record | None:
    return record_of(document) if (document := _read(_path(key))) else None


def all_documents() -> list[dict[str, Any]]:
    """The sound records, as they are stored."""
    return list(filter(None, map(_read, sorted(_folder().glob("*.json")))))


def _make_folder() -> None:
    try:
        _folder().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(error.strerror or error) from None


def write_record(key: Mapping[str, Any], about: str, record: Record) -> None:
    """`about` is for people."""
    document = {**_HEAD, "about": about, "key": key, **asdict(record)}
    _make_folder()
    try:
        with replacing(_path(key)) as file:
            file.write(json.dumps(document | {"sha256": digest(document)}, indent=1).encode())
    except HidetValueError as error:
        raise _unwritable(error) from None


@contextmanager
def _locked(path: Path, mode: int) -> Iterator[None]:
    """Among the threads and processes that share the cache. The lock ends with its holder."""
    _make_folder()
    try:
        lock = path.open("a+b")
    except OSError as error:
        raise _unwritable(error.strerror or error) from None
    with lock:
        fcntl.flock(lock, mode)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a forked child would keep it otherwise


def measuring(device: str, *, shared: bool = False) -> AbstractContextManager[None]:
    """Builds take turns on a device. Work that is not timed may be `shared` with more of its kind."""
    return _locked(_folder() / f".device-{device}.lock", fcntl.LOCK_SH if shared else fcntl.LOCK_EX)


@contextmanager
def claiming(key: Mapping[str, Any]) -> Iterator[None]:
    """Builds that want one record take turns, and all but the first find it written."""
    with _locked(path := _path(key).with_suffix(".lock"), fcntl.LOCK_EX):
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
