"""Leave a model's large tensors in its file while it is parsed, as if they were external data.

protobuf would hold a copy of them all until the last had been read out, which is twice the model's size.
"""

import os
from typing import BinaryIO

from onnx import TensorProto

# The `location` of such a tensor. No file can have this name.
SAME_FILE = "\0"

_LARGE = 1024
# For each kind of message, the numbers in onnx.proto of the fields that lead to a tensor.
_FIELDS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {9: "raw_data"},
}
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a varint is too long")


def _varint(value: int) -> bytes:
    return bytes([value & 0x7F | 0x80]) + _varint(value >> 7) if value >= 0x80 else bytes([value])


def _message(file: BinaryIO, end: int, kind: str) -> bytes:
    parts: list[bytes] = []
    reference = b""
    while file.tell() < end:
        number, wire_type = divmod(tag := _read_varint(file), 8)
        if wire_type == _VARINT:
            parts += _varint(tag), _varint(_read_varint(file))
            continue
        size = _read_varint(file) if wire_type == _DELIMITED else _FIXED_BYTES[wire_type]
        if file.tell() + size > end:
            raise ValueError("a field runs past the end of its message")
        inner = _FIELDS[kind].get(number) if size >= _LARGE else None
        if inner == "raw_data":
            place = {"location": SAME_FILE, "offset": str(file.tell()), "length": str(size)}
            entries = [{"key": key, "value": value} for key, value in place.items()]
            reference = TensorProto(data_location=TensorProto.EXTERNAL, external_data=entries).SerializeToString()
            file.seek(size, os.SEEK_CUR)
            continue
        body = _message(file, file.tell() + size, inner) if inner else file.read(size)
        parts += _varint(tag), _varint(len(body)) if wire_type == _DELIMITED else b"", body
    return b"".join([*parts, reference])  # of two values for a field, the later counts


def without_weights(file: BinaryIO) -> bytes:
    """A serialised ModelProto, in which each large `raw_data` has become a reference to `SAME_FILE`."""
    try:
        return _message(file, os.fstat(file.fileno()).st_size, "model")
    except (KeyError, ValueError, RecursionError):  # protobuf's own parser is the judge of what is malformed
        file.seek(0)
        return file.read()
