"""Named arrays in .npz files.

`numpy.savez` takes the names as keyword arguments, so it cannot save an output called "file". This uses the archive
directly, and never pickle.
"""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.lib.format import read_array, write_array
from numpy.typing import NDArray

from hidet_core import HidetValueError
from hidet_core.runtime import replacing

_SUFFIX = ".npy"


def _read_member(archive: zipfile.ZipFile, member: str) -> NDArray[Any]:
    try:
        with archive.open(member) as stream:
            return read_array(stream, allow_pickle=False)
    except Exception as error:  # damage surfaces in zipfile, zlib or Python's own parser, each with its classes
        name = member.removesuffix(_SUFFIX)
        raise HidetValueError(f"{name!r} in {archive.filename} is not an intact array of numbers: {error}") from None


def read_npz(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with zipfile.ZipFile(path) as archive:
            return {member.removesuffix(_SUFFIX): _read_member(archive, member) for member in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, UnicodeError):
        raise HidetValueError(
            f"{path} is not a whole .npz file; write one with numpy.savez(path, name=array)"
        ) from None
    except OSError as error:
        raise HidetValueError(f"cannot read {path}: {error.strerror or error}") from None


def write_npz(path: Path, arrays: Mapping[str, NDArray[Any]]) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            if "\0" in name:
                raise HidetValueError(f"the name {name!r} holds a NUL character, which a .npz file cannot store")
            # NumPy would take the member "y.npy" for the array named "y.npy", and it reads bare members too.
            member = name if name + _SUFFIX in arrays else name + _SUFFIX
            with archive.open(member, "w", force_zip64=True) as stream:
                write_array(stream, array, allow_pickle=False)
