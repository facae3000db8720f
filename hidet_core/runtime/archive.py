"""The container of every saved file: a zip archive that is checked whole before any of it is used.

    manifest.json      format, kind, version, the content, and the SHA-256 of each other member
    manifest.sha256    the SHA-256 of that
    anything else      named by the content; tensors are uncompressed and aligned, so that they can be mapped

Members are read in place and never extracted under their own names. docs/formats.md is the specification.
"""

import hashlib
import json
import mmap
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from attrs import frozen

from hidet_core.errors import HidetError, HidetValueError, UnsupportedError
from hidet_core.ir.dtypes import data_type
from hidet_core.ir.semantics import Array
from hidet_core.plugin.cores import usable_cores
from hidet_core.runtime.replace import PathLike, as_path, replacing
from hidet_core.tensor.creation import asarray
from hidet_core.tensor.device import HOST
from hidet_core.tensor.storage import ALIGNMENT, HOST_MEMORY
from hidet_core.tensor.tensor import Tensor

CUT_SHORT = "its end is missing, as after an interrupted copy"

_FORMAT = "hidet-core"
_MANIFEST, _SEAL = "manifest.json", "manifest.sha256"
_MEMBER_NAME = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*", re.ASCII)

# A member's local header: 26 bytes, the lengths of its name and of its extra fields, and then those two.
_HEADER = struct.Struct("<26xHH")
_EXTRA = struct.Struct("<HH")
_PADDING_FIELD = 0xD935
_ZIP64_FIELD_BYTES = 20
_CHUNK = 1 << 18


@frozen
class Kind:
    """What a file holds, the newest `version` of that content, and the function that users open it with."""

    name: str
    version: int
    opener: str


def _sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


class ArchiveWriter:
    """Stores equal members once. Fill in `content` before the `writing` block ends."""

    def __init__(self, file: BinaryIO, archive: zipfile.ZipFile) -> None:
        self.content: dict[str, Any] = {}
        self._file, self._archive = file, archive
        self._names: dict[tuple[str, bool], str] = {}

    def add(self, name: str, data: bytes) -> str:
        """Store `data`, and give the name of its member: one that ends in `name`, unless it is there already."""
        return self._add(name, memoryview(data), mapped=False)

    def add_tensor(self, tensor: Tensor) -> dict[str, Any]:
        """Store a tensor's values, and give what `ArchiveReader.tensor` needs."""
        data = tensor.cpu().numpy().reshape(-1).view(np.uint8).data
        return {"dtype": tensor.dtype.name, "shape": list(tensor.shape), "data": self._add("", data, mapped=True)}

    def _add(self, name: str, data: memoryview, *, mapped: bool) -> str:
        key = _sha256(data), mapped
        if key not in self._names:
            self._names[key] = f"tensors/{len(self._names)}" if mapped else f"files/{len(self._names)}-{name}"
            self._store(self._names[key], data, mapped=mapped)
        return self._names[key]

    def _store(self, name: str, data: bytes | memoryview, *, mapped: bool = False) -> None:
        if not _MEMBER_NAME.fullmatch(name):
            raise HidetValueError(f"{name!r} cannot be the name of a member of a saved file")
        entry = zipfile.ZipInfo(name)  # with no date, so that equal content makes an equal file
        entry.external_attr = 0o644 << 16
        if mapped:
            start = self._file.tell() + _HEADER.size + len(name) + _EXTRA.size + _ZIP64_FIELD_BYTES
            entry.extra = _EXTRA.pack(_PADDING_FIELD, -start % ALIGNMENT) + bytes(-start % ALIGNMENT)
        else:
            entry.compress_type = zipfile.ZIP_DEFLATED
        with self._archive.open(entry, "w", force_zip64=mapped or len(data) >= 1 << 30) as member:
            member.write(data)

    def _seal(self, kind: Kind) -> None:
        members = {name: digest for (digest, _), name in self._names.items()}
        head = {"format": _FORMAT, "kind": kind.name, "version": kind.version}
        manifest = json.dumps({**head, "content": self.content, "members": members}, allow_nan=False).encode()
        self._store(_MANIFEST, manifest)
        self._store(_SEAL, _sha256(manifest).encode())


@contextmanager
def writing(path: PathLike, kind: Kind) -> Iterator[ArchiveWriter]:
    """A new saved file, which replaces `path` once the block has ended well."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        yield (writer := ArchiveWriter(file, archive))
        writer._seal(kind)


class ArchiveReader:
    """A file whose every member has been checked. `version` is that of its `content`.

    Its members are in memory of their own, so that nothing that happens to the file reaches them; unless `mapped`.
    """

    def __init__(self, path: Path, file: BinaryIO, kind: Kind, mapped: bool) -> None:
        self.path, self._file, self._mapped = path, file, mapped
        self._archive = zipfile.ZipFile(file)
        manifest = self._manifest(kind)
        self.version: int = manifest["version"]
        self.content: dict[str, Any] = manifest["content"]
        self._members = self._read_members(manifest["members"])
        self._tensors: dict[object, Tensor] = {}
        self._in_use: set[str] = set()

    def file(self, name: str) -> bytes:
        """The bytes of the member `name`."""
        return self._members[name].tobytes()

    def tensor(self, record: dict[str, Any], *, writable: bool = False) -> Tensor:
        """A read-only tensor, the same one each time; or, after all of those, a `writable` one that nothing shares."""
        name, dtype, shape = key = record["data"], record["dtype"], tuple(record["shape"])
        if not writable and key in self._tensors:
            return self._tensors[key]
        data = self._members[name]
        if writable and (name in self._in_use or not data.flags.writeable):
            data = data.copy()
        self._in_use.add(name)
        array = data.view(data_type(dtype).numpy).reshape(shape)
        array.flags.writeable = writable
        return asarray(array) if writable else self._tensors.setdefault(key, asarray(array))

    def _manifest(self, kind: Kind) -> dict[str, Any]:
        text = self._archive.read(_MANIFEST) if _MANIFEST in self._archive.namelist() else b"{}"
        manifest = json.loads(text)
        if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
            raise HidetValueError(f"{self.path} is a zip archive, but not one that hidet-core saved, or it is damaged")
        if manifest["kind"] != kind.name:
            raise HidetValueError(f"{self.path} holds a {manifest['kind']}, and {kind.opener} opens a {kind.name}")
        if manifest["version"] > kind.version:
            raise UnsupportedError(
                f"{self.path} is in format version {manifest['version']}, and this hidet-core reads versions up to "
                f"{kind.version}; upgrade it, or save the file again with this one"
            )
        if self._archive.read(_SEAL) != _sha256(text).encode():
            raise ValueError("its manifest does not match its checksum")
        return manifest

    def _entries(self, listed: Collection[str]) -> list[zipfile.ZipInfo]:
        entries = [entry for entry in self._archive.infolist() if entry.filename not in (_MANIFEST, _SEAL)]
        for entry in entries:
            if not _MEMBER_NAME.fullmatch(entry.filename.removesuffix("/")):
                raise ValueError(f"the member {entry.filename!r} would lie outside its folder")
        entries = [entry for entry in entries if not entry.is_dir()]
        if sorted(entry.filename for entry in entries) != sorted(listed):
            raise ValueError("its members are not those that its manifest lists")
        return entries

    def _start(self, entry: zipfile.ZipInfo) -> int:
        """Where the bytes of an uncompressed member begin."""
        lengths = _HEADER.unpack(os.pread(self._file.fileno(), _HEADER.size, entry.header_offset))
        start: int = entry.header_offset + _HEADER.size + sum(lengths)
        if start + entry.file_size > os.fstat(self._file.fileno()).st_size:
            raise ValueError(f"the member {entry.filename} runs past the end of the file")
        return start

    def _destinations(self, stored: Sequence[zipfile.ZipInfo]) -> list[Array]:
        if not self._mapped:
            return [block.owner for block in HOST_MEMORY.allocate_together([x.file_size for x in stored], HOST)]
        pages = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        with suppress(OSError, AttributeError):  # not every system has huge pages for files
            pages.madvise(mmap.MADV_HUGEPAGE)
        return [np.frombuffer(pages, np.uint8, entry.file_size, self._start(entry)) for entry in stored]

    def _read_members(self, digests: dict[str, str]) -> dict[str, Array]:
        entries = self._entries(digests)
        starts = {entry: self._start(entry) for entry in entries if entry.compress_type == zipfile.ZIP_STORED}
        arrays = dict(zip(starts, self._destinations(list(starts)), strict=True))
        arrays |= {x: np.frombuffer(self._archive.read(x), np.uint8) for x in entries if x not in starts}

        def digest(entry: zipfile.ZipInfo) -> str:
            return self._read(arrays[entry], starts[entry]) if entry in starts else _sha256(arrays[entry].data)

        entries.sort(key=lambda entry: -entry.file_size)  # so that the threads finish together
        with ThreadPoolExecutor(usable_cores()) as threads:
            for entry, found in zip(entries, threads.map(digest, entries), strict=True):
                if found != digests[entry.filename]:
                    raise ValueError(f"the member {entry.filename} does not match its checksum")
        return {entry.filename: array for entry, array in arrays.items()}

    def _read(self, array: Array, start: int) -> str:
        """Fill `array` from the file, and give its SHA-256. Each chunk is hashed while it is still in the L2 cache."""
        # A mapping is checked through a buffer, so that pages which no run touches never count as the process's.
        digest, buffer = hashlib.sha256(), np.empty(_CHUNK if self._mapped else 0, np.uint8)
        for offset in range(0, len(array), _CHUNK):
            chunk = array[offset : offset + _CHUNK]
            chunk = buffer[: len(chunk)] if self._mapped else chunk
            digest.update(chunk.data[: os.preadv(self._file.fileno(), [chunk.data], start + offset)])
        return digest.hexdigest()


_SIGNS_OF_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, OverflowError, RuntimeError)


@contextmanager
def reading(path: PathLike, kind: Kind, *, mmap: bool = False) -> Iterator[ArchiveReader]:
    """Open a saved file. Whatever the block finds amiss in the content is reported as damage to the file."""
    given = as_path(path)
    try:
        file = given.open("rb")
    except OSError as error:
        raise HidetValueError(f"cannot read {given}: {error.strerror or error}") from None
    with file:
        if (start := file.read(4)) != b"PK\3\4":
            found = "does not begin as one does; if it is a model, `hidet compile` builds it" if start else "is empty"
            raise HidetValueError(f"{given} is not a saved {kind.name}: it {found}")
        try:
            if not zipfile.is_zipfile(file):
                raise ValueError(CUT_SHORT)
            yield ArchiveReader(given, file, kind, mmap)
        except HidetError:
            raise
        except (*_SIGNS_OF_DAMAGE, ValueError, LookupError, TypeError, AttributeError) as error:
            reason = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
            raise HidetValueError(f"{given} is damaged or has been altered: {reason}") from error
