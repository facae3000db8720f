"""A caching, stream-ordered allocator.

Every block belongs to the stream that used it last, and a stream that takes one over first waits for that stream.
So a block can be freed while kernels still use it: whoever gets it next is behind them in the same queue.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from weakref import WeakValueDictionary

from hidet_core import HidetMemoryError
from hidet_cuda.driver import call
from hidet_cuda.gpu import Gpu, GpuLike, find_gpu
from hidet_cuda.streams import Stream, torch_cuda

_SMALLEST = 512

# With unified addressing, no two GPUs share an address.
_blocks: "WeakValueDictionary[int, Block]" = WeakValueDictionary()


def rounded(nbytes: int) -> int:
    """Sizes come eight to each doubling, so that shapes which differ a little share blocks."""
    step = max(_SMALLEST, 1 << max(nbytes.bit_length() - 4, 0))
    return max(1, -(-nbytes // step)) * step


class Block:
    """Device memory. When the last reference goes, it returns to its allocator, unless it has no `size` to return."""

    __slots__ = ("__weakref__", "address", "allocator", "size", "stream")

    def __init__(self, allocator: "Allocator", address: int, size: int, stream: Stream) -> None:
        self.allocator, self.address, self.size, self.stream = allocator, address, size, stream
        _blocks[address] = self

    def __del__(self) -> None:
        if self.size:  # no lock and no driver call: this may run anywhere
            self.allocator.freed.append((self.stream, self.size, self.address))


class Allocator:
    """One GPU's. The caller holds `gpu.current()`."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.freed: list[tuple[Stream, int, int]] = []
        self._idle: defaultdict[tuple[Stream, int], list[int]] = defaultdict(list)
        self._first: Stream | None = None
        self._one_stream = True

    def _notice(self, stream: Stream) -> None:
        self._first = self._first or stream
        self._one_stream &= stream is self._first

    def _sort_freed(self) -> None:
        while self.freed:
            stream, size, address = self.freed.pop()
            self._idle[stream, size].append(address)

    def allocate(self, nbytes: int, stream: Stream) -> Block:
        self._notice(stream)
        self._sort_freed()
        size = rounded(nbytes)
        idle = self._idle.get((stream, size))
        return Block(self, idle.pop() if idle else self._from_driver(size), size, stream)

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
        return sum(size * len(addresses) for (_, size), addresses in self._idle.items())

    def release(self) -> None:
        """Give the idle blocks back to the driver."""
        self._sort_freed()
        call("cuCtxSynchronize")
        while self._idle:
            for address in self._idle.popitem()[1]:
                call("cuMemFree", address)


@cache
def allocator_of(gpu: Gpu) -> Allocator:
    return Allocator(gpu)


def blocks_at(addresses: Iterable[int]) -> list[Block]:
    return [block for address in addresses if (block := _blocks.get(address)) is not None]


def gpu_holding(addresses: Iterable[int]) -> Gpu:
    """The first GPU, for a kernel that takes no tensor."""
    block = next(filter(None, map(_blocks.get, addresses)), None)
    return block.allocator.gpu if block else find_gpu()


def empty_cache(device: GpuLike = None) -> None:
    """Give the memory that no tensor uses back to the driver, for torch or another process to have."""
    with (gpu := find_gpu(device)).current():
        allocator_of(gpu).release()
