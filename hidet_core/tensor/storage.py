"""Blocks of memory. The core manages the host's; every other device's belongs to its back end."""

import contextlib
import ctypes
import itertools
import mmap
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from hidet_core.errors import HidetMemoryError, HidetValueError, PluginError, UnsupportedError
from hidet_core.ir.semantics import Array
from hidet_core.plugin.registry import Hook, registry
from hidet_core.tensor.device import HOST, Device

ALIGNMENT = 64
_HUGE_PAGE = 2 << 20


class Storage:
    """`nbytes` bytes at `address`, valid while `owner` lives. On the host, `owner` is a contiguous NumPy array."""

    __slots__ = ("address", "device", "nbytes", "owner")

    def __init__(self, device: Device, address: int, nbytes: int, owner: Any) -> None:
        self.device, self.address, self.nbytes, self.owner = device, address, nbytes, owner

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has an address of its own."""
        if self.device != HOST:
            raise UnsupportedError(f"a tensor on {self.device} cannot be copied this way; use its copy or cpu method")
        return Storage.of, (self.owner,)

    @staticmethod
    def of(array: Array) -> "Storage":
        """Host storage on the array's memory, which it keeps alive."""
        try:
            address = ctypes.addressof(ctypes.c_char.from_buffer(array.data))  # quicker, where it works
        except (TypeError, ValueError):
            address = array.ctypes.data
        return Storage(HOST, address, array.nbytes, array)


class Memory(ABC):
    """The memory of one kind of device. `dlpack_type` is DLPack's number for it, if it can be exchanged that way."""

    dlpack_type: int | None = None

    @abstractmethod
    def allocate(self, nbytes: int, device: Device, *, lasting: bool = False) -> Storage:
        """Uninitialised memory. A `lasting` block is used by many runs, and is aligned to `ALIGNMENT`."""

    @abstractmethod
    def upload(self, array: Array, device: Device) -> Storage:
        """The contents of a contiguous array, on `device`."""

    @abstractmethod
    def download(self, storage: Storage) -> Array:
        """The contents of `storage`, as a contiguous array of any shape and dtype. It may have no `owner`."""

    def allocate_together(self, sizes: Sequence[int], device: Device) -> list[Storage]:
        """Lasting blocks that will be read in this order, and freed together."""
        return [self.allocate(nbytes, device, lasting=True) for nbytes in sizes]

    def copy(self, storage: Storage) -> Storage:
        """The same contents, in new memory."""
        return self.upload(self.download(storage).copy(), storage.device)

    def copy_into(self, destination: Storage, source: Storage) -> None:
        """Overwrite a block with another of the same size. Only host calls and `CompiledGraph.run_into` need this."""
        raise UnsupportedError(f"the back end for {source.device} cannot copy into a given block")

    def free_bytes(self, device: Device) -> int | None:
        """How much more can be allocated, if that is known."""
        return None

    def dlpack_stream(self, device: Device) -> int | None:
        """The stream on which imported memory will be used, as DLPack names it."""
        return None

    def lend(self, storage: Storage, stream: int | None) -> None:  # noqa: B027 - without streams there is nothing to do
        """Make `storage` ready for another library to use on `stream`."""

    def adopt(self, storage: Storage) -> Storage:
        """The same memory, which another library owns, with whatever the back end needs in order to track it."""
        return storage


class HostMemory(Memory):
    """Transfers share the array. Large lasting blocks get huge pages, so that streaming them spares the TLB."""

    dlpack_type = 1

    def allocate(self, nbytes: int, device: Device, *, lasting: bool = False) -> Storage:
        try:
            return Storage.of(self._aligned(nbytes) if lasting else np.empty(nbytes, np.uint8))
        except (MemoryError, OSError):
            raise HidetMemoryError(f"cannot allocate {nbytes:,} bytes on {device}") from None

    def allocate_together(self, sizes: Sequence[int], device: Device) -> list[Storage]:
        """End to end, so that they share huge pages, and a prefetch that runs past one block reaches the next."""
        starts = [0, *itertools.accumulate(-(-nbytes // ALIGNMENT) * ALIGNMENT for nbytes in sizes)]
        block = self.allocate(starts[-1], device, lasting=True).owner
        return [Storage.of(block[start : start + nbytes]) for start, nbytes in zip(starts, sizes, strict=False)]

    @staticmethod
    def _aligned(nbytes: int) -> Array:
        if nbytes >= _HUGE_PAGE // 2 and hasattr(mmap, "MADV_HUGEPAGE"):
            alignment = _HUGE_PAGE
            pages = mmap.mmap(-1, nbytes + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(OSError):  # a kernel without huge pages refuses the advice
                pages.madvise(mmap.MADV_HUGEPAGE)
            block = np.frombuffer(pages, np.uint8)
        else:
            alignment = ALIGNMENT
            block = np.empty(nbytes + alignment, np.uint8)
        start = -block.ctypes.data % alignment
        return block[start : start + nbytes]

    def upload(self, array: Array, device: Device) -> Storage:
        return Storage.of(array)

    def download(self, storage: Storage) -> Array:
        array: Array = storage.owner
        return array

    def copy_into(self, destination: Storage, source: Storage) -> None:
        ctypes.memmove(destination.address, source.address, source.nbytes)


HOST_MEMORY = HostMemory()


class DeviceDriver:
    """As much of a back end as tensors need: its name, and its memory."""

    name: str
    memory: Memory = HOST_MEMORY
    priority = 0


BACKENDS: Hook[DeviceDriver] = Hook(
    "register_backend", "Backend instances", lambda record: isinstance(record, DeviceDriver)
)


def find_driver(kind: str) -> DeviceDriver:
    """The back end for a kind of device, or an error that says how to get it."""
    drivers = BACKENDS.records()
    for driver in drivers:
        if driver.name == kind:
            return driver
    if absence := registry().explain_absence(kind):
        raise PluginError(f"there is no back end for the device {kind!r}: {absence}")
    known = ", ".join(sorted({driver.name for driver in drivers})) or "none"
    raise HidetValueError(f"no installed plugin has a back end for the device {kind!r} (back ends: {known})")


def memory_of(device: Device) -> Memory:
    """The memory of a device, from its back end."""
    return HOST_MEMORY if device is HOST or device == HOST else find_driver(device.kind).memory


_deferring: ContextVar[bool] = ContextVar("hidet_deferring_uploads", default=False)


@contextlib.contextmanager
def deferring_uploads() -> Iterator[None]:
    """Inside, a tensor that moves to a device leaves its data on the host until a run needs it.

    So reading and rewriting a model needs no device, and never waits for one.
    """
    token = _deferring.set(True)
    try:
        yield
    finally:
        _deferring.reset(token)


def storage_place(device: Device) -> Device:
    """Where a tensor that moves to `device` now keeps its data."""
    return HOST if device.virtual or _deferring.get() else device
