"""Kernel launches, one at a time or as a CUDA graph.

A launch's arguments point into a table of 64-bit words, which is filled in before each run.

A graph is built from kernel nodes. Stream capture would be broken by a synchronisation in any other thread, and would
fix the addresses. A replay updates the nodes whose words have changed, so it copies no tensor and keeps none alive.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from ctypes import addressof, c_void_p
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hidet_core import HidetValueError
from hidet_cuda.driver import bindings, call, failure
from hidet_cuda.gpu import Gpu
from hidet_cuda.sizes import evaluate

Table: TypeAlias = NDArray[np.uint64]
# Something that is queued on the driver's stream that it is given.
Work: TypeAlias = Callable[[Any], object]

_MOST_BLOCKS, _MOST_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_UNKNOWN = 1 << 63  # no address, size or seed
_NODE_FIELDS = "gridDimX", "gridDimY", "gridDimZ", "blockDimX", "blockDimY", "blockDimZ", "sharedMemBytes"


def launch_shape(name: str, record: Mapping[str, Any], sizes: Sequence[int], gpu: Gpu) -> list[int] | None:
    """The grid, the block and the shared bytes; or None if there is nothing to do."""
    grid, block = ([evaluate(size, sizes) for size in record[key]] for key in ("grid", "block"))
    shared = evaluate(record["shared"], sizes)
    if min(grid) <= 0:
        return None
    if any(map(int.__gt__, grid + block, _MOST_BLOCKS + _MOST_THREADS)) or min(block) < 1 or math.prod(block) > 1024:
        raise HidetValueError(
            f"{name} needs a grid of {grid} blocks of {block} threads; "
            f"CUDA allows {list(_MOST_BLOCKS)} blocks of 1 to 1024 threads"
        )
    if not 0 <= shared <= gpu.shared_bytes:
        raise HidetValueError(f"{name} needs {shared} bytes of shared memory; {gpu.name} has {gpu.shared_bytes}")
    return [*grid, *block, shared]


class Launch:
    """`function`, with a `launch_shape`, on the `words` of a table."""

    def __init__(self, name: str, function: Any, shape: Sequence[int], table: Table, words: Sequence[int]) -> None:
        self._name, self._function, self._shape, self.words = name, function, shape, words
        start = table.ctypes.data
        self._arguments = (c_void_p * len(words))(*(start + table.itemsize * word for word in words))
        self._launch = bindings("driver").cuLaunchKernel

    def __call__(self, stream: Any) -> None:
        (status,) = self._launch(self._function, *self._shape, stream, addressof(self._arguments), 0)
        if status:
            raise failure(f"the launch of {self._name}", status)

    def node_parameters(self) -> Any:
        parameters = bindings("driver").CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.kernelParams = self._function, addressof(self._arguments)
        for field, value in zip(_NODE_FIELDS, self._shape, strict=True):
            setattr(parameters, field, value)
        return parameters


class KernelGraph:
    """Consecutive launches, queued by one call to the driver."""

    def __init__(self, gpu: Gpu, launches: Sequence[Launch], table: Table) -> None:
        self._table, self._applied = table, table.copy()
        self._readers: dict[int, list[tuple[Any, Launch]]] = {}
        graph, previous = gpu.create(self, "cuGraphCreate", "cuGraphDestroy", 0), list[Any]()
        for launch in launches:
            previous = [call("cuGraphAddKernelNode", graph, previous, len(previous), launch.node_parameters())]
            for word in launch.words:
                self._readers.setdefault(word, []).append((previous[0], launch))
        self._executable = gpu.create(self, "cuGraphInstantiate", "cuGraphExecDestroy", graph, 0)

    def __call__(self, stream: Any) -> None:
        if changed := np.flatnonzero(self._table != self._applied).tolist():
            stale = {launch: node for word in changed for node, launch in self._readers.get(word, ())}
            self._applied[changed] = _UNKNOWN  # in case of an interruption
            for launch, node in stale.items():  # replays that are already queued keep their old ones
                call("cuGraphExecKernelNodeSetParams", self._executable, node, launch.node_parameters())
            self._applied[changed] = self._table[changed]
        call("cuGraphLaunch", self._executable, stream)
