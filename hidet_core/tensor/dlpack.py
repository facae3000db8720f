"""DLPack for any device, and for bfloat16.

NumPy makes and consumes the capsules, and so manages their lifetimes in C. It knows only the host and its own dtypes,
so a capsule's labels are changed on the way through. An array that stands for a device's memory is never read.
"""

import ctypes
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from hidet_core.errors import UnsupportedError
from hidet_core.ir.dtypes import DataType, bfloat16, data_type, uint16
from hidet_core.ir.semantics import Array
from hidet_core.tensor.device import HOST, Device
from hidet_core.tensor.storage import BACKENDS, HOST_MEMORY, Storage, memory_of

_UINT, _BFLOAT = 1, 4
_IS_COPIED = 2
_VERSIONED, _VERSIONED_HEADER_BYTES = b"dltensor_versioned", 32

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class NeedsCopy(UnsupportedError):
    """An array's memory cannot be shared."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"an array must be contiguous and aligned to be shared, and {reason}; use asarray")


class _Labels(ctypes.Structure):
    """A DLTensor. The rest of its dtype lies in the padding after `code`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


def _labels(capsule: Any) -> _Labels:
    name = _name(capsule)
    return _Labels.from_address(_pointer(capsule, name) + _VERSIONED_HEADER_BYTES * (name == _VERSIONED))


def dlpack_device(device: Device) -> tuple[int, int]:
    if (kind := memory_of(device).dlpack_type) is None:
        raise UnsupportedError(f"tensors on {device} cannot be exchanged through DLPack; call .cpu() first")
    return kind, device.id or 0


def export_array(array: Array, **options: Any) -> Any:
    """A capsule for an array on the host, with the flags that NumPy gives it. `options` are the consumer's."""
    if array.dtype.name != bfloat16.name:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _labels(capsule).code = _BFLOAT
    return capsule


def export_storage(storage: Storage, shape: tuple[Any, ...], dtype: DataType, **options: Any) -> Any:
    """A capsule that keeps a device's `storage` alive. If the `options` ask for a copy, `storage` is one."""
    device = dlpack_device(storage.device)
    memory_of(storage.device).lend(storage, options.get("stream"))
    typestr = (uint16 if dtype is bfloat16 else dtype).numpy.str
    interface = {"version": 3, "data": (storage.address, False), "shape": shape, "typestr": typestr}
    array = np.asarray(SimpleNamespace(__array_interface__=interface, storage=storage)).view(dtype.numpy)
    capsule = export_array(array, **{key: options[key] for key in options.keys() & {"max_version"}})
    labels = _labels(capsule)
    labels.device_type, labels.device_id = device
    if options.get("copy") and _name(capsule) == _VERSIONED:
        ctypes.c_uint64.from_address(ctypes.addressof(labels) - 8).value |= _IS_COPIED  # the flags come just before
    return capsule


def device_of(producer: Any) -> Device:
    """Where a producer's memory is. Any that no back end knows may be the host's, as pinned memory is."""
    kind, number = producer.__dlpack_device__() if hasattr(producer, "__dlpack_device__") else (None, 0)
    if kind in (None, HOST_MEMORY.dlpack_type):
        return HOST
    names = [driver.name for driver in BACKENDS.records() if driver.memory.dlpack_type == kind]
    return Device(names[0], number or None) if names else HOST


def _consume(export: Callable[..., Any], *, on_device: bool = False) -> Array:
    """The array that NumPy makes of the capsule from `export`."""
    originals: list[tuple[Any, _Labels, int, int]] = []

    def relabelled(**options: Any) -> Any:
        labels = _labels(capsule := export(**options))
        originals.append((capsule, labels, labels.device_type, labels.code))
        labels.device_type = HOST_MEMORY.dlpack_type if on_device else labels.device_type
        labels.code = _UINT if labels.code == _BFLOAT else labels.code
        return capsule

    try:
        array = np.from_dlpack(SimpleNamespace(__dlpack__=relabelled, __dlpack_device__=lambda: (1, 0)))
    finally:
        for _, labels, device_type, code in originals:  # for the producer's deleter
            labels.device_type, labels.code = device_type, code
    return array.view(bfloat16.numpy) if originals[-1][-1] == _BFLOAT else array


def import_array(producer: Any) -> Array:
    """An array on the memory of a producer on the host, with its strides and its read-only flag."""
    return _consume(producer.__dlpack__)


def import_storage(producer: Any, device: Device) -> tuple[tuple[int, ...], DataType, Storage]:
    """The shape, dtype and memory of a contiguous tensor on `device`."""
    stream = memory_of(device).dlpack_stream(device)
    array = _consume(lambda **_: producer.__dlpack__(stream=stream), on_device=True)
    shape, dtype, contiguous = array.shape, data_type(array.dtype), array.flags.c_contiguous
    owner = array.base.base if isinstance(array.base, np.ndarray) else array.base  # the capsule
    storage = Storage(device, array.ctypes.data, array.nbytes, owner)
    del array  # a traceback that showed it would read the device's memory
    if not contiguous:
        raise NeedsCopy("this one is strided")
    return shape, dtype, storage
