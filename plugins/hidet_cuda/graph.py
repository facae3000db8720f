"""A compiled graph as a CUDA graph: all the launches of a run, replayed by one call."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np

from hidet_core import CompiledGraph, HidetTypeError, HidetValueError, Storage, Tensor, UnsupportedError, asarray
from hidet_core.ir import is_static
from hidet_cuda.allocator import allocator_of, blocks_at
from hidet_cuda.driver import bindings, call
from hidet_cuda.gpu import Gpu, find_gpu
from hidet_cuda.library import diverted
from hidet_cuda.memory import copy_into
from hidet_cuda.streams import Stream, as_stream, stream_on, stream_to_run_on

_REMEMBERED_SHAPES = 16


@cache
def _capture_stream(gpu: Gpu) -> Stream:
    """The default stream cannot be captured. Nothing ever runs on this one."""
    return Stream(gpu.device)


def _storage(tensor: Tensor) -> Storage:
    assert tensor.storage is not None
    return tensor.storage


class _Capture:
    """One run, on fixed addresses. It keeps alive the blocks and the code that the run used."""

    def __init__(self, compiled: CompiledGraph, inputs: list[Tensor]) -> None:
        self.inputs, self._executable = inputs, None
        with diverted(self._record):
            self.outputs: list[Tensor] = compiled.run_async(inputs)

    def _record(self, gpu: Gpu, addresses: Sequence[int], enqueue: Callable[[Stream], None]) -> None:
        given = {_storage(tensor).address for tensor in self.inputs}  # those last only as their tensors make them
        self._addresses, self._kept = addresses, (blocks_at(set(addresses) - given), enqueue)
        stream, driver = _capture_stream(gpu), bindings("driver")
        # In this mode other threads may go on allocating, which the default would turn into errors.
        call("cuStreamBeginCapture", stream.handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueue(stream)
        except BaseException:
            status, broken = driver.cuStreamEndCapture(stream.handle)
            if not status:
                call("cuGraphDestroy", broken)
            raise
        graph = call("cuStreamEndCapture", stream.handle)
        try:
            self._executable = gpu.create(self, "cuGraphInstantiate", "cuGraphExecDestroy", graph, 0)
        finally:
            call("cuGraphDestroy", graph)

    def replay(self, gpu: Gpu, stream: Stream) -> None:
        if self._executable is not None:  # or the plan has no steps
            allocator_of(gpu).claim(self._addresses, stream)
            call("cuGraphLaunch", self._executable, stream.handle)


class CudaGraph:
    """Made by `cuda_graph`. The results of a run are copies, which belong to the caller.

    `inputs` and `outputs` are the tensors that the latest run read and wrote; the next run on those shapes overwrites
    them. Each new set of shapes is captured when it first comes, and the latest 16 are kept. A donated input is not
    copied, so its address is part of the capture.
    """

    def __init__(self, compiled: CompiledGraph, example: Sequence[Any] = ()) -> None:
        if compiled.graph_execution.program is not None:
            raise UnsupportedError(
                "a graph with branches, loops, host calls, random numbers or sizes that data decides "
                "cannot be a CUDA graph, which replays fixed launches; run it as it is"
            )
        self._compiled, self._gpu, self._weights = compiled, find_gpu(compiled.device), compiled.weights
        self._donated = compiled.graph_execution.donated
        self._captures: dict[tuple[object, ...], _Capture] = {}
        self._latest: _Capture | None = None
        if not example and all(is_static(spec.shape) for spec in compiled.inputs):
            example = [np.zeros(spec.shape, spec.dtype.numpy) for spec in compiled.inputs]
            example = [asarray(zeros, device=compiled.device) for zeros in example]
        if example or not compiled.inputs:
            tensors = self._tensors(example)
            with self._gpu.current():
                self._load(tensors)

    def _captured(self) -> _Capture:
        if self._latest is None:
            raise HidetValueError("the graph's sizes are symbolic, so give inputs to cuda_graph or to the first run")
        return self._latest

    @property
    def inputs(self) -> list[Tensor]:
        return list(self._captured().inputs)

    @property
    def outputs(self) -> list[Tensor]:
        return list(self._captured().outputs)

    def _tensors(self, values: Sequence[Any]) -> list[Tensor]:
        names = self._compiled.input_names
        if not isinstance(values, list | tuple) or len(values) != len(names):
            raise HidetTypeError(f"the graph takes a list of {len(names)} inputs ({', '.join(names)})")
        tensors = [asarray(value, device=self._compiled.device) for value in values]
        for position in self._donated.values():
            given, tensor = values[position], tensors[position]
            if given is not tensor and getattr(given, "data_ptr", int)() != _storage(tensor).address and tensor.size:
                raise HidetValueError(f"the input {names[position]!r} is donated, so it must be contiguous on the GPU")
        for name, tensor in zip(names, tensors, strict=True):
            if tensor.is_symbolic():
                raise HidetValueError(f"the input {name!r} is symbolic, expected values on {self._compiled.device}")
        return tensors

    def _load(self, tensors: list[Tensor]) -> _Capture:
        """The capture for these inputs, with their values in its own."""
        if self._compiled.weights != self._weights:
            self._captures, self._weights = {}, self._compiled.weights
        donated = self._donated.values()
        key = tuple((x.shape, x.dtype, i in donated and _storage(x).address) for i, x in enumerate(tensors))
        if (capture := self._captures.pop(key, None)) is None:
            capture = _Capture(self._compiled, [x if i in donated else x.copy() for i, x in enumerate(tensors)])
            if len(self._captures) >= _REMEMBERED_SHAPES:
                del self._captures[next(iter(self._captures))]
        else:
            for own, given in zip(map(_storage, capture.inputs), map(_storage, tensors), strict=True):
                if own.address != given.address:
                    copy_into(own, given)
        self._captures[key] = self._latest = capture
        return capture

    def run_async(self, inputs: Sequence[Any] | None = None, stream: Stream | None = None) -> list[Tensor]:
        """Queue a run on `stream`, or on the current one. With no `inputs`, it takes the values in `self.inputs`."""
        with nullcontext() if stream is None else as_stream(stream, self._gpu.device):
            self._gpu.check()
            tensors = self.inputs if inputs is None else self._tensors(inputs)
            with self._gpu.current():
                queue = stream_to_run_on(self._gpu)
                capture = self._load(tensors)
                capture.replay(self._gpu, queue)
                return [y if i in self._donated else y.copy() for i, y in enumerate(capture.outputs)]

    def run(self, inputs: Sequence[Any] | None = None) -> list[Tensor]:
        """`run_async`, and wait for it."""
        outputs = self.run_async(inputs)
        stream_on(self._gpu).synchronize()
        return outputs
