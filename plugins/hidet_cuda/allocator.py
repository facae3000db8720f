"""A caching, stream-ordered allocator.

Every block belongs to the stream that used it last, and a stream that takes one over first waits for that stream.
So a block can be freed while kernels still use it: whoever gets it next is behind them in the same queue.

Another library may be reading an exported block on any stream. Those are reused in batches, after a wait for the whole
GPU. Idle blocks go back to the driver once they come to twice the most memory that was ever in use.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from weakref import WeakValueDictionary

from hidet_core import HidetMemoryError
from hidet_cuda.driver import bindings, call, device_count
from hidet_cuda.gpu import Gpu, GpuLike, find_gpu
from hidet_cuda.streams import Stream, shared_stream, torch_cuda

_SMALLEST = 512
_SPARE_BYTES, _MOST_EXPORTED, _MOST_FREE_LISTS = 64 << 20, 256, 1024

# With unified addressing, no two GPUs share an address.
_blocks: "WeakValueDictionary[int, Block]" = WeakValueDictionary()


def rounded(nbytes: int) -> int:
    """Sizes come eight to each doubling, so that shapes which differ a little share blocks."""
    step = max(_SMALLEST, 1 << max(nbytes.bit_length() - 4, 0))
    return max(1, -(-nbytes // step)) * step


class Block:
    """Device memory. When the last reference goes, it returns to its allocator, unless it has no `size` to return."""

    __slots__ = ("__weakref__", "address", "allocator", "exported", "size", "stream")

    def __init__(self, allocator: "Allocator", address: int, size: int, stream: Stream) -> None:
        self.allocator, self.address, self.size, self.stream = allocator, address, size, stream
        self.exported = False
        _blocks[address] = self

    def __del__(self) -> None:
        if self.size:  # no lock and no driver call: this may run anywhere
            self.allocator.freed.append((None if self.exported else self.stream, self.size, self.address))


class Allocator:
    """One GPU's. The caller holds `gpu.current()`."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.freed: list[tuple[Stream | None, int, int]] = []
        self._idle: dict[tuple[Stream, int], list[int]] = {}
        self._exported: list[tuple[int, int]] = []
        self._held = self._used = self._peak = 0
        self._first: Stream | None = None
        self._one_stream = True

    def _notice(self, stream: Stream) -> None:
        self._first = self._first or stream
        self._one_stream &= stream is self._first

    def _sort_freed(self) -> None:
        while self.freed:
            stream, size, address = self.freed.pop()
            self._used -= size
            if stream is None:
                self._exported.append((size, address))
            else:
                self._idle.setdefault((stream, size), []).append(address)

    def allocate(self, nbytes: int, stream: Stream) -> Block:
        self._notice(stream)
        self._sort_freed()
        size = rounded(nbytes)
        if (stream, size) not in self._idle:
            self._trim(stream)
        if idle := self._idle.get((stream, size)):
            address = idle.pop()
            if not idle:  # the key would keep its stream alive
                del self._idle[stream, size]
        else:
            address = self._from_driver(size)
            self._held += size
        self._used += size
        self._peak = max(self._peak, self._used)
        return Block(self, address, size, stream)

    def _trim(self, stream: Stream) -> None:
        exported = sum(size for size, _ in self._exported)
        if self.idle_bytes() - exported > 2 * self._peak + _SPARE_BYTES or len(self._idle) > _MOST_FREE_LISTS:
            self.release()
        elif exported > _SPARE_BYTES or len(self._exported) >= _MOST_EXPORTED:
            self._wait_for_consumers(stream)

    def _wait_for_consumers(self, stream: Stream) -> None:
        call("cuCtxSynchronize")
        while self._exported:
            size, address = self._exported.pop()
            self._idle.setdefault((stream, size), []).append(address)

    def _from_driver(self, size: int) -> int:
        try:
            return int(call("cuMemAlloc", size))
        except HidetMemoryError:
            self.release()
            if theirs := torch_cuda():  # its cache has whatever a model has freed, such as stolen weights
                theirs.empty_cache()
        try:
            return int(call("cuMemAlloc", size))
        except HidetMemoryError:
            raise HidetMemoryError(f"cannot allocate {size:,} bytes on {self.gpu.device}") from None

    def adopt(self, address: int, stream: Stream) -> Block:
        """A block for memory that another library owns, and has made ready for `stream`."""
        self._notice(stream)
        self.claim([address], stream)
        return _blocks.get(address) or Block(self, address, 0, stream)

    def claim(self, addresses: Iterable[int], stream: Stream) -> None:
        """Hand `stream` the blocks that begin at any of `addresses`."""
        self._notice(stream)
        if self._one_stream:
            return
        strays = [block for block in blocks_at(addresses) if block.stream is not stream]
        for previous in {block.stream for block in strays}:
            stream.wait_stream(previous)
        for block in strays:
            block.stream = stream

    def idle_bytes(self) -> int:
        self._sort_freed()
        return self._held - self._used

    def release(self) -> None:
        """Give the idle blocks back to the driver."""
        self._sort_freed()
        self._wait_for_consumers(shared_stream(self.gpu))
        while self._idle:
            (_, size), addresses = self._idle.popitem()
            for address in addresses:
                call("cuMemFree", address)
                self._held -= size


@cache
def allocator_of(gpu: Gpu) -> Allocator:
    return Allocator(gpu)


def blocks_at(addresses: Iterable[int]) -> list[Block]:
    return [block for address in addresses if (block := _blocks.get(address)) is not None]


@contextmanager
def ordered_with_owners(addresses: Iterable[int], stream: Stream) -> Iterator[None]:
    """Another library fills, reads and reuses its memory on its own stream. So work on that memory keeps that order."""
    theirs = shared_stream(find_gpu(stream.device))
    foreign = stream is not theirs and any(x and not getattr(_blocks.get(x), "size", 0) for x in addresses)
    if foreign:
        stream.wait_stream(theirs)
    yield
    if foreign:
        theirs.wait_stream(stream)


def gpu_holding(addresses: Sequence[int]) -> Gpu:
    """The first GPU, for a kernel that takes no tensor."""
    if blocks := blocks_at(addresses):
        return blocks[0].allocator.gpu
    if device_count() == 1 or not any(addresses):
        return find_gpu()
    ordinal = bindings("driver").CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return find_gpu(int(call("cuPointerGetAttribute", ordinal, max(addresses))))


def empty_cache(device: GpuLike = None) -> None:
    """Give the memory that no tensor uses back to the driver, for torch or another process to have."""
    with (gpu := find_gpu(device)).current():
        allocator_of(gpu).release()
        gpu.tidy()
