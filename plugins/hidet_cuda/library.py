"""Load a graph's cubins, and launch plans on them.

A binary's `details["kernels"]` has, for each of the plan's kernels, the launches that make it up. A launch names its
`function` and `file`; its `grid`, `block` and `shared` bytes, in the form of `sizes`; and its arguments, which are
positions among the step's `buffers` and `sizes`, and then, if it `fails`, the status word and the step's tag.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from ctypes import Array, addressof, c_double, c_int64, c_uint64, c_void_p, memmove, sizeof
from pathlib import Path
from typing import Any, TypeAlias

from attrs import evolve

from hidet_core import Binary, HidetValueError, Plan, Step, UnsupportedError
from hidet_cuda.allocator import allocator_of, gpu_holding
from hidet_cuda.architectures import find_target, lacking
from hidet_cuda.driver import bindings, call, failure
from hidet_cuda.gpu import Gpu, failure_tag
from hidet_cuda.sizes import evaluate
from hidet_cuda.streams import Event, Stream, stream_to_run_on
from hidet_offload import Invocation, LibraryCalls, Workspace

# The version of `details`, and of the arguments that kernels take.
ABI = 1

_MOST_BLOCKS, _MOST_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
_SHARED_WITHOUT_ASKING = 48 << 10
_REMEMBERED_SHAPES = 256

# A step's launches, each the leading arguments of `cuLaunchKernel` and its pointers into the table; and its calls.
_Work: TypeAlias = tuple[list[tuple[list[Any], "Array[c_void_p]"]], Sequence[Invocation]]

# It is given the GPU, the addresses in use, and a function that queues the plan on a stream.
Recorder: TypeAlias = Callable[[Gpu, Sequence[int], Callable[[Stream], None]], None]
_recorder: ContextVar[Recorder | None] = ContextVar("hidet_cuda_recorder", default=None)


@contextmanager
def diverted(recorder: Recorder) -> Iterator[None]:
    """Inside, a run is handed to `recorder` in place of being launched."""
    token = _recorder.set(recorder)
    try:
        yield
    finally:
        _recorder.reset(token)


def lacking_for(binary: Binary, gpu: Gpu | None = None) -> str | None:
    if binary.details["abi"] > ABI:
        return "a newer CUDA back end; upgrade hidet-core"
    return lacking(binary.arch, binary.details["toolkit"], gpu)


class CudaLibrary:
    """Nothing is loaded until it is launched. `folder` is where it was just built."""

    def __init__(self, binary: Binary, folder: Path = Path()) -> None:
        self._binary, self.folder = binary, folder
        self._modules: dict[tuple[Gpu, str], Any] = {}
        self._functions: dict[tuple[Gpu, str], Any] = {}
        self._granted: dict[tuple[Gpu, str], int] = {}

    def binary(self) -> Binary:
        return self._binary

    def function(self, gpu: Gpu, launch: Mapping[str, Any], shared: int) -> Any:
        """The launch's function, allowed `shared` bytes of shared memory."""
        file, key = launch["file"], (gpu, launch["function"])
        if (gpu, file) not in self._modules:
            if missing := lacking_for(self._binary, gpu):
                raise UnsupportedError(f"the code is for {self._binary.arch}, and this machine lacks {missing}")
            self._modules[gpu, file] = gpu.create(self, "cuModuleLoadData", "cuModuleUnload", self._binary.files[file])
        if key not in self._functions:
            self._functions[key] = call("cuModuleGetFunction", self._modules[gpu, file], launch["function"].encode())
        if shared > self._granted.get(key, _SHARED_WITHOUT_ASKING):
            limit = bindings("driver").CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", self._functions[key], limit, shared)
            self._granted[key] = shared
        return self._functions[key]

    def launcher(self, plan: Plan) -> "Launcher":
        return Launcher(self, plan)


def _shape(step: Step, launch: Mapping[str, Any], sizes: Sequence[int], gpu: Gpu) -> list[int] | None:
    """The grid, the block and the shared bytes; or None if there is nothing to do."""
    grid, block = ([evaluate(size, sizes) for size in launch[key]] for key in ("grid", "block"))
    shared = evaluate(launch["shared"], sizes)
    if min(grid) <= 0:
        return None
    if any(map(int.__gt__, grid + block, _MOST_BLOCKS + _MOST_THREADS)) or min(block) < 1 or math.prod(block) > 1024:
        raise HidetValueError(
            f"{step.name} needs a grid of {grid} blocks of {block} threads; "
            f"CUDA allows {list(_MOST_BLOCKS)} blocks of 1 to 1024 threads"
        )
    if not 0 <= shared <= gpu.shared_bytes:
        raise HidetValueError(f"{step.name} needs {shared} bytes of shared memory; {gpu.name} has {gpu.shared_bytes}")
    return [*grid, *block, shared]


class Launcher:
    """The arguments of every launch point into one table, so a run only fills that in, and makes one call a launch.

    The table holds the status word's address, each step's tag, the sizes, and the buffers' addresses.
    """

    def __init__(self, library: CudaLibrary, plan: Plan) -> None:
        steps, binary = plan.steps, library.binary()
        self._library, self._steps = library, steps
        self._launches = [() if step.call else binary.details["kernels"][step.kernel] for step in steps]
        features = tuple(binary.details.get("features", ()))
        self._calls = LibraryCalls(plan, lambda: evolve(find_target(binary.arch), features=features))
        self._workspaces: dict[Gpu, Workspace] = {}
        self._first_size = 1 + len(steps)
        self._first_buffer = self._first_size + 1 + max((i for step in steps for i in step.sizes), default=0)
        buffers = 1 + max((i for step in steps for i in step.buffers), default=0)
        self._tables: dict[Gpu, Array[c_uint64]] = {}
        self._length = self._first_buffer + buffers
        self._queues: dict[tuple[Gpu, bytes], list[_Work]] = {}

    def _buffers(self, gpu: Gpu, step: Step) -> list[int]:
        return [self._tables[gpu][self._first_buffer + i] for i in step.buffers]

    def _lower(self, gpu: Gpu, number: int, sizes: Sequence[int]) -> Sequence[Invocation]:
        if not (step := self._steps[number]).call:
            return ()
        workspace = self._workspaces.setdefault(gpu, Workspace(gpu.device))
        return self._calls.lower(number, self._buffers(gpu, step), [sizes[i] for i in step.sizes], workspace)

    def _prepare(self, gpu: Gpu, sizes: Sequence[int]) -> list[_Work]:
        table, queue = self._tables[gpu], []
        for number, (step, launches) in enumerate(zip(self._steps, self._launches, strict=True)):
            calls = []
            for launch in launches:
                if (shape := _shape(step, launch, [sizes[i] for i in step.sizes], gpu)) is None:
                    continue
                places = [self._first_buffer + step.buffers[i] for i in launch["buffers"]]
                places += [self._first_size + step.sizes[i] for i in launch["sizes"]]
                if launch["fails"]:
                    table[0], table[1 + number] = gpu.status_address, failure_tag(step)
                    places += [0, 1 + number]
                pointers = (c_void_p * len(places))(*(addressof(table) + 8 * place for place in places))
                calls.append(([self._library.function(gpu, launch, shape[-1]), *shape], pointers))
            queue.append((calls, self._lower(gpu, number, sizes)))
        return queue

    def __call__(
        self, addresses: "Array[c_void_p]", sizes: "Array[c_int64]", seconds: "Array[c_double] | None"
    ) -> None:
        if self._steps:
            self.run(gpu_holding(addresses), addresses, sizes, seconds)

    def run(
        self, gpu: Gpu, addresses: "Array[c_void_p]", sizes: "Array[c_int64]", seconds: "Array[c_double] | None"
    ) -> None:
        gpu.check()  # under torch, nothing else of ours may ever synchronise
        marks = [] if seconds is None else [Event(True, device=gpu.device) for _ in range(len(self._steps) + 1)]
        with gpu.current():
            if gpu not in self._tables:
                self._tables[gpu] = (c_uint64 * self._length)()
            table, key = addressof(self._tables[gpu]), (gpu, bytes(sizes))
            for start, end, values in (
                (self._first_size, self._first_buffer, sizes),
                (self._first_buffer, self._length, addresses),
            ):
                memmove(table + 8 * start, values, min(sizeof(values), 8 * (end - start)))
            if (queue := self._queues.get(key)) is None:
                if len(self._queues) >= _REMEMBERED_SHAPES:
                    self._queues = {}
                queue = self._queues[key] = self._prepare(gpu, list(sizes))
            used: Iterable[int] = addresses
            if gpu in self._workspaces:
                used = [*used, *(block.address for block in self._workspaces[gpu].blocks)]

            def enqueue(stream: Stream) -> None:
                launch, handle = bindings("driver").cuLaunchKernel, bindings("driver").CUstream(stream.handle)
                for number, (calls, invocations) in enumerate(queue):
                    if marks:
                        marks[number].record(stream)
                    for arguments, pointers in calls:
                        (status,) = launch(*arguments, handle, addressof(pointers), 0)
                        if status:
                            raise failure(f"the launch of {self._steps[number].name}", status)
                    for invocation in invocations:
                        step = self._steps[number]
                        invocation.make(step, self._buffers(gpu, step), stream.handle)
                if marks:
                    marks[-1].record(stream)

            if (recorder := _recorder.get()) and seconds is None:  # a timed run is the tuner's rehearsal
                return recorder(gpu, list(used), enqueue)
            allocator_of(gpu).claim(used, stream := stream_to_run_on(gpu))
            enqueue(stream)
        if seconds is not None:
            seconds[:] = [end.elapsed_time(start) / 1e3 for start, end in itertools.pairwise(marks)]
        return None
