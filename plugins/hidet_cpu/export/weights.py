"""The file of exported weights. All numbers are little-endian.

    "HIDETWTS", version (8 bytes), the file's length (8), checksum (8), layout (32)
    each weight, at a multiple of 64 bytes

`layout` names the code that can read it. The checksum is the sum of `word[i] * (2 * i + 1)` over the 64-bit words
that follow the header, where `i` counts from the start of the file.
"""

import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hidet_core import Tensor

VERSION = 1

_HEADER = struct.Struct("<8sQQQ32s")
_ALIGNMENT = 64
_CHUNK = 1 << 22


def offsets(weights: Sequence[Tensor]) -> list[int]:
    """Where each weight starts, and then the file's length."""
    starts = [_HEADER.size]
    for weight in weights:
        nbytes = weight.numpy().nbytes
        starts.append(starts[-1] + nbytes + -nbytes % _ALIGNMENT)
    return starts


def write_weights(path: Path, weights: Sequence[Tensor], layout: bytes) -> None:
    checksum = 0
    with path.open("wb") as file:
        file.seek(_HEADER.size)
        for weight in weights:
            data = weight.numpy().reshape(-1).view(np.uint8)
            for start in range(0, data.size, _CHUNK):
                chunk = data[start : start + _CHUNK]
                words, first = np.pad(chunk, (0, -chunk.size % _ALIGNMENT)).view("<u8"), file.tell() // 8
                checksum += int((words * (2 * np.arange(first, first + words.size, dtype=np.uint64) + 1)).sum())
                file.write(words.data)
        length = file.tell()
        file.seek(0)
        file.write(_HEADER.pack(b"HIDETWTS", VERSION, length, checksum % 2**64, layout))
