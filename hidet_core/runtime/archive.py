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
from collections.abc import Iterator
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
from hidet_core.tensor.creation import from_numpy
from hidet_core.tensor.storage import ALIGNMENT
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
_CHUNK = 1 << 20
_MOST_PRIVATE_MAPPINGS = 256  # each holds a file descriptor, of which a process often has 1024


@frozen
class Kind:
    """What a file holds, the newest `version` of that content, and the function that users open it with."""

    name: str
    version: int
    opener: str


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
        key = hashlib.sha256(data).hexdigest(), mapped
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
        self._store(_SEAL, hashlib.sha256(manifest).hexdigest().encode())


@contextmanager
def writing(path: PathLike, kind: Kind) -> Iterator[ArchiveWriter]:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        yield (writer := ArchiveWriter(file, archive))
        writer._seal(kind)


class ArchiveReader:
    """A file whose every member has been checked. `version` is that of its `content`."""

    def __init__(self, path: Path, file: BinaryIO, kind: Kind) -> None:
        self.path, self._file = path, file
        self._archive = zipfile.ZipFile(file)
        manifest = self._manifest(kind)
        self.version: int = manifest["version"]
        self.content: dict[str, Any] = manifest["content"]
        self._map = self._mapping(mmap.ACCESS_READ)
        self._tensors: dict[object, Tensor] = {}
        self._files: dict[str, bytes] = {}
        self._spans: dict[str, tuple[int, int]] = {}
        self._private_mappings = 0
        self._check(manifest["members"])

    def file(self, name: str) -> bytes:
        if name in self._files:
            return self._files[name]
        start, size = self._spans[name]
        return self._map[start : start + size]

    def tensor(self, record: dict[str, Any], *, writable: bool = False) -> Tensor:
        """A tensor on the file's own pages, the same one each time. Writes to a `writable` one stay private to it."""
        key = record["data"], record["dtype"], tuple(record["shape"])
        if not writable and key in self._tensors:
            return self._tensors[key]
        if record["data"] in self._spans:
            start, size = self._spans[record["data"]]
            data = self._private(start, size) if writable else np.frombuffer(self._map, np.uint8, size, start)
        else:  # a zip tool has packed the file again
            data = np.frombuffer(bytearray(self._files[record["data"]]), np.uint8)
        tensor = from_numpy(data.view(data_type(record["dtype"]).numpy).reshape(record["shape"]))
        return tensor if writable else self._tensors.setdefault(key, tensor)

    def _private(self, start: int, size: int) -> Array:
        """Bytes of the file that are copied when they are written; or at once, where a mapping is not worth it."""
        if size < mmap.ALLOCATIONGRANULARITY or self._private_mappings >= _MOST_PRIVATE_MAPPINGS:
            return np.frombuffer(self._map, np.uint8, size, start).copy()
        self._private_mappings += 1
        lead = start % mmap.ALLOCATIONGRANULARITY
        return np.frombuffer(self._mapping(mmap.ACCESS_COPY, start - lead, lead + size), np.uint8, size, lead)

    def _mapping(self, access: int, start: int = 0, size: int = 0) -> mmap.mmap:
        pages = mmap.mmap(self._file.fileno(), size, access=access, offset=start)
        with suppress(OSError, AttributeError):  # not every system has huge pages for files
            pages.madvise(mmap.MADV_HUGEPAGE)
        return pages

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
        if self._archive.read(_SEAL) != hashlib.sha256(text).hexdigest().encode():
            raise ValueError("its manifest does not match its checksum")
        return manifest

    def _check(self, digests: dict[str, str]) -> None:
        entries = [entry for entry in self._archive.infolist() if entry.filename not in (_MANIFEST, _SEAL)]
        for entry in entries:
            if not _MEMBER_NAME.fullmatch(entry.filename.removesuffix("/")):
                raise ValueError(f"the member {entry.filename!r} would lie outside its folder")
        entries = [entry for entry in entries if not entry.is_dir()]
        if sorted(entry.filename for entry in entries) != sorted(digests):
            raise ValueError("its members are not those that its manifest lists")
        for entry in entries:
            if entry.compress_type == zipfile.ZIP_STORED:
                lengths = _HEADER.unpack_from(self._map, entry.header_offset)
                self._spans[entry.filename] = entry.header_offset + _HEADER.size + sum(lengths), entry.file_size
            else:
                self._files[entry.filename] = self._archive.read(entry)
        with ThreadPoolExecutor(usable_cores()) as threads:
            for name, digest in zip(digests, threads.map(self._digest, digests), strict=True):
                if digest != digests[name]:
                    raise ValueError(f"the member {name} does not match its checksum")

    def _digest(self, name: str) -> str:
        if name in self._files:
            return hashlib.sha256(self._files[name]).hexdigest()
        (start, size), digest = self._spans[name], hashlib.sha256()
        # Read, and not taken from the mapping, so that pages which no run touches never count as the process's.
        for offset in range(0, size, _CHUNK):
            digest.update(os.pread(self._file.fileno(), min(_CHUNK, size - offset), start + offset))
        return digest.hexdigest()


_SIGNS_OF_DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, OverflowError, RuntimeError)


@contextmanager
def reading(path: PathLike, kind: Kind) -> Iterator[ArchiveReader]:
    """Whatever the block finds amiss in the content is reported as damage to the file."""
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
            yield ArchiveReader(given, file, kind)
        except HidetError:
            raise
        except (*_SIGNS_OF_DAMAGE, ValueError, LookupError, TypeError, AttributeError) as error:
            reason = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
            raise HidetValueError(f"{given} is damaged or has been altered: {reason}") from error
