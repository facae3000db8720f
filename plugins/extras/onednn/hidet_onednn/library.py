"""Finding oneDNN, and the part of its C interface that is used. Versions 2 and 3 differ only in here."""

import ctypes
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from ctypes import Array, byref, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from hidet_core import UnsupportedError

SETTING = "HIDET_ONEDNN_LIBRARY"
_NAMES = ("libdnnl.so.3", "libdnnl.so.2")
_INSTALL = (
    "install oneDNN 2.6 or later (Debian and Ubuntu: apt install libdnnl-dev; conda: conda install -c conda-forge "
    f"onednn), or set {SETTING} to the path of libdnnl.so"
)

_STATUSES = ("success", "out of memory", "invalid arguments", "unimplemented", "no more kernels", "runtime error")
_FLOAT32, _ANY_FORMAT, _CPU, _IN_ORDER, _OWN_SCRATCHPAD, _ADD = 3, 1, 1, 1, 1, 0x1FFF0
_SEQUENTIAL, _OPENMP = 1, 2
_MOST_AXES, _STRUCTURE_BYTES = 12, 8192
_ELTWISE = {
    2: {"relu": 0x1F, "clip": 0xFF, "swish": 0xDF, "gelu_tanh": 0xCF, "gelu_erf": 0x30},
    3: {"relu": 0x20, "clip": 0x2E, "swish": 0x2C, "gelu_tanh": 0x2B, "gelu_erf": 0x31},
}
# Version 2 describes an operation with these, and then makes any primitive's descriptor from that.
_DESCRIPTIONS = {
    "convolution_forward": "dilated_convolution_forward",
    "softmax_forward": "softmax_v2_forward",
    "matmul": "matmul",
}


class _Version(ctypes.Structure):
    _fields_ = (("major", c_int), ("minor", c_int), ("patch", c_int), ("hash", c_void_p), ("cpu_runtime", c_int))


class Handle:
    """A pointer to one of the library's objects, which keeps alive those that it `needs`."""

    def __init__(self, address: int | None, *needs: object) -> None:
        self.address, self._as_parameter_, self.needs = address, c_void_p(address), needs


def dims(sizes: Sequence[int]) -> "Array[c_int64]":
    return (c_int64 * _MOST_AXES)(*sizes)


class Dnnl(ctypes.CDLL):
    """All tensors are float32."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.dnnl_version.restype = ctypes.POINTER(_Version)
        self.dnnl_primitive_desc_query_md.restype = c_void_p
        self.dnnl_memory_desc_get_size.restype = c_size_t
        version = self.dnnl_version().contents
        self.major, self.__version__ = version.major, f"{version.major}.{version.minor}.{version.patch}"
        if not (2, 6) <= (version.major, version.minor) < (4, 0):
            raise OSError(f"{path} is version {self.__version__}")
        if version.cpu_runtime not in (_SEQUENTIAL, _OPENMP):
            raise OSError(f"{path} is not built for OpenMP")
        self.engine = self.create("engine", _CPU, c_size_t(0))

    def call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self, f"dnnl_{name}")(*arguments):
            reason = _STATUSES[status] if status < len(_STATUSES) else f"status {status}"
            raise RuntimeError(f"oneDNN {self.__version__} refused dnnl_{name}: {reason}")

    def create(self, kind: str, *arguments: Any, by: str = "") -> Handle:
        self.call(by or f"{kind}_create", byref(address := c_void_p()), *arguments)
        handle = Handle(address.value, *arguments)
        weakref.finalize(handle, getattr(self, f"dnnl_{kind}_destroy"), address).atexit = False
        return handle

    def _structure(self, name: str, *arguments: Any) -> Handle:
        """Version 2 has the caller hold its descriptions."""
        self.call(name, block := (c_int64 * (_STRUCTURE_BYTES // 8))(), *arguments)
        return Handle(ctypes.addressof(block), block)

    def stream(self) -> Handle:
        return self.create("stream", self.engine, _IN_ORDER)

    def layout(self, shape: Sequence[int], strides: Sequence[int] | None = None) -> Handle:
        """A memory descriptor. Without `strides`, a primitive may choose them."""
        way, last = ("tag", _ANY_FORMAT) if strides is None else ("strides", dims(strides))
        if self.major == 2:
            return self._structure(f"memory_desc_init_by_{way}", len(shape), dims(shape), _FLOAT32, last)
        return self.create("memory_desc", len(shape), dims(shape), _FLOAT32, last, by=f"memory_desc_create_with_{way}")

    def layout_in(self, descriptor: Handle, argument: int) -> Handle:
        """That of one of a primitive's arguments. It has no bytes if the primitive has no such argument."""
        return Handle(self.dnnl_primitive_desc_query_md(descriptor, 255, argument), descriptor)

    def attributes(self, addend: Handle | None = None, eltwise: tuple[str, float, float] | None = None) -> Handle:
        """With these post-operations, and a scratchpad that the caller gives."""
        attributes, post_ops = self.create("primitive_attr"), self.create("post_ops")
        if addend:
            self.call("post_ops_append_binary", post_ops, _ADD, addend)
        if eltwise:
            name, *numbers = eltwise
            scale = [c_float(1)] if self.major == 2 else []
            self.call("post_ops_append_eltwise", post_ops, *scale, _ELTWISE[self.major][name], *map(c_float, numbers))
        self.call("primitive_attr_set_post_ops", attributes, post_ops)
        self.call("primitive_attr_set_scratchpad_mode", attributes, _OWN_SCRATCHPAD)
        return attributes

    def descriptor(self, operation: str, attributes: Handle, *arguments: Any) -> Handle:
        """The descriptor of the primitive that the library prefers for this operation."""
        if self.major == 2:
            description = self._structure(f"{_DESCRIPTIONS[operation]}_desc_init", *arguments)
            return self.create("primitive_desc", description, attributes, self.engine, None)
        by = f"{operation}_primitive_desc_create"
        return self.create("primitive_desc", self.engine, *arguments, attributes, by=by)

    def reorder(self, source: Handle, result: Handle) -> Handle:
        arguments = source, self.engine, result, self.engine, self.attributes()
        return self.create("primitive_desc", *arguments, by="reorder_primitive_desc_create")

    def memory(self, layout: Handle, address: int | None) -> Handle:
        """The address -1 has the library allocate it."""
        return self.create("memory", layout, self.engine, c_void_p(address))


def _places() -> Iterator[str]:
    if chosen := os.environ.get(SETTING):
        yield chosen
        return
    prefixes = filter(None, (sys.prefix, os.environ.get("CONDA_PREFIX")))
    yield from (str(path) for prefix in prefixes for name in _NAMES if (path := Path(prefix, "lib", name)).exists())
    yield from _NAMES


@cache
def load() -> Dnnl:
    problems = []
    for place in _places():
        try:
            return Dnnl(place)
        except (OSError, AttributeError) as error:
            problems.append(str(error))
    raise UnsupportedError(f"the library oneDNN cannot be loaded ({'; '.join(problems)}); {_INSTALL}")
