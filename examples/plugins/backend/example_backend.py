"""A whole back end. Its device is the host's memory under another name, and its kernels are NumPy.

A real one turns each `Fusion` into code in `generate`. This one keeps the fusion, and evaluates it at each launch.
"""

import ctypes
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hidet_core import (
    Backend,
    Device,
    KernelCode,
    Memory,
    Schedule,
    Storage,
    Target,
    Task,
    TensorNode,
    compute,
    hookimpl,
    tensor_input,
)
from hidet_core.ir import Fusion, ScatterCompute, SortCompute, Symbol, evaluate_task, ravel, size_evaluator, substitute
from hidet_core.runtime import Plan

HIDET_INTERFACE = 2
NAME = "example_backend"


class PlainMemory(Memory):
    def allocate(self, nbytes: int, device: Device, *, lasting: bool = False) -> Storage:
        block = np.empty(nbytes + 64, np.uint8)
        block = block[-block.ctypes.data % 64 :][:nbytes]
        return Storage(device, block.ctypes.data, nbytes, block)

    def upload(self, array: NDArray[Any], device: Device) -> Storage:
        storage = self.allocate(array.nbytes, device)
        ctypes.memmove(storage.address, array.ctypes.data, array.nbytes)
        return storage

    def download(self, storage: Storage) -> NDArray[Any]:
        return np.frombuffer(ctypes.string_at(storage.address, storage.nbytes), np.uint8).copy()

    def copy_into(self, destination: Storage, source: Storage) -> None:
        ctypes.memmove(destination.address, source.address, source.nbytes)


def _view(node: TensorNode, address: int | None, sizes: Mapping[Symbol, int]) -> NDArray[Any]:
    shape = list(map(size_evaluator(sizes), node.shape))
    memory = (ctypes.c_char * (int(np.prod(shape)) * node.dtype.nbytes)).from_address(address or 1)
    return np.ndarray(shape, node.dtype.numpy, memoryview(memory))


def _run(fusion: Fusion, arrays: Mapping[Any, NDArray[Any]], sizes: Mapping[Symbol, int]) -> None:
    """inputs --prologues--> the task --epilogues--> outputs"""
    task, given = fusion.task, {x: arrays[x] for x in fusion.inputs}

    def evaluate(*nodes: TensorNode) -> list[NDArray[Any]]:
        return evaluate_task(Task(task.name, list(given), nodes), list(given.values()), sizes)

    if isinstance(task.primitive, ScatterCompute):  # it works in place: its base is what its output holds now
        arrays = {**arrays, fusion.direct[task.primitive.base]: arrays[fusion.outputs[0]]}
    operands = [
        arrays[fusion.direct[x]] if x in fusion.direct else evaluate(fusion.prologues[x])[0] for x in task.inputs
    ]
    stores = []
    for y, result in zip(task.outputs, evaluate_task(task, operands, sizes), strict=True):
        if y in fusion.direct:
            stores.append((fusion.direct[y], np.arange(result.size), result))
            continue
        epilogue, source = fusion.epilogues[y], tensor_input("result", y.dtype, y.shape)
        given[source] = result

        def everywhere(expr: Any, epilogue: Any = epilogue, source: TensorNode = source) -> TensorNode:
            def at(*indices: Any) -> Any:
                return substitute(
                    expr, {**dict(zip(epilogue.axes, indices, strict=True)), epilogue.result: source[indices]}
                )

            return compute("stored", source.shape, at)

        for write in epilogue.writes:
            places, values = evaluate(everywhere(ravel(write.indices, write.tensor.shape)), everywhere(write.value))
            stores.append((write.tensor, places, values))
    for node, places, values in stores:  # only now, since an output may lie over an input
        np.put(arrays[node], places, values)


class Kernels:
    folder = Path(__file__).parent  # of their source

    def __init__(self, kernels: Sequence[KernelCode]) -> None:
        self._kernels = list(kernels)

    def launcher(self, plan: Plan) -> Callable[..., None]:
        def launch(addresses: Sequence[int], values: Sequence[int], seconds: Any) -> None:
            for position, step in enumerate(plan.steps):
                kernel, start = self._kernels[step.kernel], time.perf_counter()
                sizes = dict(zip(kernel.symbols, (values[i] for i in step.sizes), strict=True))
                buffers = zip(kernel.code.inputs + kernel.code.outputs, step.buffers, strict=True)
                _run(kernel.code, {node: _view(node, addresses[i], sizes) for node, i in buffers}, sizes)
                if seconds is not None:
                    seconds[position] = time.perf_counter() - start

        return launch


class NumPyBackend(Backend):
    name = NAME
    memory = PlainMemory()

    def target(self, arch: str | None) -> Target:
        return Target(backend=NAME, arch=arch or "any", vector_bytes=1, vector_registers=0, caches=())

    def generate(self, fusion: Fusion, function: Any, target: Target) -> KernelCode:
        return KernelCode(fusion, tuple(fusion.symbols))

    def compile(self, kernels: Sequence[KernelCode], target: Target, advance: Callable[[int], object]) -> Kernels:
        advance(len(kernels))
        return Kernels(kernels)


@hookimpl
def register_backend() -> list[Backend]:
    return [NumPyBackend()]


@hookimpl
def register_schedule() -> list[Schedule]:
    """Every task needs one. These leave all the work to `generate`."""
    kinds = None, ScatterCompute, SortCompute
    return [Schedule("generic", NAME, lambda task, target: None, primitive=kind, priority=-100) for kind in kinds]
