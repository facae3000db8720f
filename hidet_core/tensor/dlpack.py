"""DLPack for any device, and for bfloat16.

NumPy makes and consumes the capsules, and so manages their lifetimes in C. It knows only the host and its own dtypes,
so a capsule's labels are changed on the way through. The arrays here are never read.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from hidet_core.errors import UnsupportedError
from hidet_core.ir.dtypes import DataType, bfloat16, data_type, uint16
from hidet_core.tensor.device import HOST, Device
from hidet_core.tensor.storage import BACKENDS, HOST_MEMORY, Storage, memory_of

_UINT, _BFLOAT = 1, 4
_VERSIONED, _VERSIONED_HEADER_BYTES = b"dltensor_versioned", 32

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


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


def export(storage: Storage, shape: tuple[Any, ...], dtype: DataType, stream: Any, max_version: Any) -> Any:
    """A capsule that keeps `storage` alive. `stream` is the consumer's."""
    device = dlpack_device(storage.device)
    memory_of(storage.device).lend(storage, stream)
    typestr = (uint16 if dtype is bfloat16 else dtype).numpy.str
    interface = {"version": 3, "data": (storage.address, False), "shape": shape, "typestr": typestr}
    holder = SimpleNamespace(__array_interface__=interface, storage=storage)
    capsule = np.asarray(holder).__dlpack__(**({} if max_version is None else {"max_version": max_version}))
    labels = _labels(capsule)
    labels.device_type, labels.device_id = device
    labels.code = _BFLOAT if dtype is bfloat16 else labels.code
    return capsule


def device_of(producer: Any) -> Device:
    """Where a producer's memory is. Any that no back end knows may be the host's, as pinned memory is."""
    kind, number = producer.__dlpack_device__() if hasattr(producer, "__dlpack_device__") else (None, 0)
    if kind in (None, HOST_MEMORY.dlpack_type):
        return HOST
    names = [driver.name for driver in BACKENDS.records() if driver.memory.dlpack_type == kind]
    return Device(names[0], number or None) if names else HOST


def consume(producer: Any, device: Device) -> tuple[tuple[int, ...], DataType, Storage]:
    """The shape, dtype and memory of a contiguous tensor on `device`."""
    memory = memory_of(device)
    capsule = producer.__dlpack__(stream=memory.dlpack_stream(device))
    labels = _labels(capsule)
    given = labels.device_type, labels.code
    labels.device_type, labels.code = HOST_MEMORY.dlpack_type, _UINT if labels.code == _BFLOAT else labels.code
    try:
        array = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (1, 0)))
    finally:
        labels.device_type, labels.code = given  # for the producer's deleter
    shape, dtype, contiguous = array.shape, data_type(array.dtype), array.flags.c_contiguous
    storage = Storage(device, array.ctypes.data, array.nbytes, array.base)
    del array  # a traceback that showed it would read the device's memory
    if not contiguous:
        raise UnsupportedError(f"a tensor on {device} must be contiguous to be imported; make it so first")
    return shape, bfloat16 if given[1] == _BFLOAT else dtype, memory.adopt(storage)


def source_address(producer: Any) -> int:
    """Where the first element of a producer on a device is."""
    if hasattr(producer, "data_ptr"):  # torch would refuse to export one that needs gradients
        return int(producer.data_ptr())
    labels = _labels(capsule := producer.__dlpack__(stream=-1))
    address = (labels.data or 0) + labels.byte_offset
    del capsule
    return int(address)
