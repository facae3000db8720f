"""Results as files in the cache: one for each, named by a hash of everything that decides it."""

import fcntl
import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from attrs import asdict, fields_dict, frozen

from hidet_core import BuildError, HidetValueError, option
from hidet_core.runtime import replacing
from hidet_tuning.trial import Result

_HEAD = {"format": "hidet-core", "kind": "tuning record", "version": 1}
# The key under which each field of a result is stored.
_KEYS = {name: name for name in fields_dict(Result)} | {"skip_reason": "obstacle"}


@frozen
class Record:
    """`cost` is the seconds that it took to get `result`, generating and compiling included."""

    result: Result
    cost: float


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _folder() -> Path:
    return Path(option.get_cache_dir(), "tuning")


def _path(key: Mapping[str, Any]) -> Path:
    return _folder() / f"{digest([_HEAD, key])[:32]}.json"


@contextmanager
def _writing() -> Iterator[None]:
    try:
        _folder().mkdir(parents=True, exist_ok=True)
        yield
    except (OSError, HidetValueError) as error:
        raise BuildError(
            f"cannot keep tuning records in {_folder()}: {getattr(error, 'strerror', error)}; "
            "make room there, or point HIDET_CACHE_DIR at a writable folder"
        ) from None


def record_of(document: Mapping[str, Any]) -> Record:
    """Fields that a later release has added are ignored."""
    stored = {**document["result"]}
    result = Result(**{name: stored[key] for name, key in _KEYS.items() if key in stored})
    for seconds in result.seconds, result.default_seconds, document["cost"]:
        if type(seconds) not in (int, float) or not 0 <= seconds < math.inf:
            raise ValueError(f"a record has {seconds!r} for a number of seconds")
    return Record(result, document["cost"])


def _read(path: Path) -> dict[str, Any] | None:
    """None if the file is missing or damaged."""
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


def write_record(key: Mapping[str, Any], about: str, record: Record) -> None:
    """`about` describes it for people."""
    result = {_KEYS[name]: value for name, value in asdict(record.result).items() if value != []}
    document = {**_HEAD, "about": about, "key": key, "result": result, "cost": record.cost}
    with _writing(), replacing(_path(key)) as file:
        file.write(json.dumps(document | {"sha256": digest(document)}, indent=1).encode())


@contextmanager
def _locked(path: Path, mode: int) -> Iterator[None]:
    """A lock among the threads and processes that share the cache. It ends with its holder."""
    with _writing():
        lock = path.open("a+b")
    with lock:
        fcntl.flock(lock, mode)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a forked child would keep it otherwise


def device_lock(device: str, *, shared: bool = False) -> AbstractContextManager[None]:
    """One build at a time measures on a device. Work that is not timed takes the lock as `shared`."""
    return _locked(_folder() / f".device-{device}.lock", fcntl.LOCK_SH if shared else fcntl.LOCK_EX)


@contextmanager
def record_lock(key: Mapping[str, Any]) -> Iterator[None]:
    """Of the builds that want one record, the first measures it and the others then find it written."""
    with _locked(path := _path(key).with_suffix(".lock"), fcntl.LOCK_EX):
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
