"""The real cuDNN. With no GPU it still validates, plans and compiles each graph, for a device that we describe.

Only what needs a device is replaced: the handle, and execution. That is done in NumPy, on the simulator's streams and
memory, from what the library's own objects hold and by the meaning that NVIDIA's manual gives them.
"""

import ctypes
import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest

import hidet
from hidet_cudnn import library, lowerings
from tests.cuda_rig import gpu
from tests.cuda_rig.driver import devices, streams
from tests.support.gpu_libraries import device_array, queue
from tests.support.gpus import strict_memory

_GRAPH_TYPES = {"HALF": "float16", "BFLOAT16": "bfloat16", "FLOAT": "float32", "DOUBLE": "float64"}
_C_TYPES = {0: "float32", 1: "float64", 2: "float16", 9: "bfloat16"}  # from cudnn_graph.h


def _described(arch):
    with gpu.configured(arch=arch):
        own = devices.attributes()
    return {
        "deviceVer": 10 * int(arch[3:]),
        "deviceName": arch,
        "multiProcessorCount": own["MULTIPROCESSOR_COUNT"],
        "maxSharedMemoryPerBlock": own["MAX_SHARED_MEMORY_PER_BLOCK"],
        "maxSharedMemoryPerBlockOptin": own["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"],
        "maxCtasPerSM": own["MAX_BLOCKS_PER_MULTIPROCESSOR"],
        "maxThreadsPerSM": own["MAX_THREADS_PER_MULTIPROCESSOR"],
        "maxGridSize": [2**31 - 1, 65535, 65535],
        "maxBlockSize": [1024, 1024, 64],
        "warpSize": 32,
        "maxThreadsPerBlock": 1024,
        "maxRegistersPerSM": 65536,
        "regsPerBlock": 65536,
        "reservedSharedMemoryPerBlock": 1024,
        "oversizedSharedMemoryPerBlock": 0,
        "l2CacheSize": 40 << 20,
        "smClockRateKHz": 1410000,
        "memClockRateKHz": 1593000,
        "memoryBusWidth": 5120,
        "totalGlobalMem": 40 << 30,
        "pciDeviceId": 0,
        "cudaDeviceId": 0,
        "isTccDriver": 0,
        "supportCoopLaunch": 1,
        "driverVer": 13000,
    }


def _softmax(x, axis):
    powers = np.exp(x - np.nan_to_num(x.max(axis, keepdims=True), neginf=0))
    return powers / np.maximum(powers.sum(axis, keepdims=True), 1e-300)


def _conv(image, weight, pre_padding, post_padding, stride, dilation):
    assert image.ndim in (4, 5)
    padded = np.pad(image, [(0, 0), (0, 0), *zip(pre_padding, post_padding, strict=True)])
    groups, total = image.shape[1] // weight.shape[1], 0
    for tap in itertools.product(*map(range, weight.shape[2:])):
        axes = zip(tap, weight.shape[2:], padded.shape[2:], stride, dilation, strict=True)
        seen = padded[:, :, *(slice(i * gap, size - (taps - 1 - i) * gap, step) for i, taps, size, step, gap in axes)]
        grouped = seen.reshape(len(seen), groups, -1, *seen.shape[2:])
        total += np.einsum("ngc...,gkc->ngk...", grouped, weight[:, :, *tap].reshape(groups, -1, weight.shape[1]))
    return total.reshape(len(image), len(weight), *total.shape[3:])


def _sdpa(q, k, v, use_causal_mask, generate_stats, bias=0):
    scores = q @ k.swapaxes(2, 3) + bias
    return (
        _softmax(np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf) if use_causal_mask else scores, 3) @ v
    )


_NODES = {"CONV_FPROP": _conv, "SDPA": _sdpa, "bias": np.add, "relu": lambda x: np.maximum(x, 0)}


def _interpret(graph, addresses):
    def array(tensor):
        assert addresses[tensor.uid] % 16 == 0
        return device_array(addresses[tensor.uid], _GRAPH_TYPES[tensor.data_type.name], tensor.dim, tensor.stride)

    values = {}
    for node in graph.nodes:
        inputs = {port: values[id(x)] if x.is_virtual else array(x).astype(float) for port, x in node.inputs.items()}
        if node.node_type.name == "POINTWISE":
            result = _NODES[node.params["mode"]](*inputs.values())
        else:
            result = _NODES[node.node_type.name](**inputs, **{k: v for k, v in node.params.items() if v is not None})
        y = next(iter(node.outputs.values()))
        assert list(result.shape) == list(y.dim)
        values[id(y)] = result
        if not y.is_virtual:
            array(y)[...] = result


def _stand_in(cudnn, seen, monkeypatch):
    frontend, handles = cudnn.frontend, {}

    class Graph(frontend.pygraph):
        def __init__(self, handle, **types):
            properties = frontend.create_device_properties(json.dumps(_described(seen.arch)))
            super().__init__(**types, device_property=properties, sm_version=int(seen.arch[3:]))

        def deselect_numeric_notes(self, notes):
            seen.barred.append({note.name for note in notes})
            return super().deselect_numeric_notes(notes)

        def execute(self, addresses, workspace, handle):
            def run():
                if nbytes := self.get_workspace_size():
                    device_array(workspace, "uint8", [nbytes])[:] = 0xFF
                _interpret(self, addresses)

            queue(handle.stream, run)

    def create_handle():
        assert not streams.captures
        number = len(handles) + 1
        return handles.setdefault(number, SimpleNamespace(backend_handle=number, stream=0))

    def tensor(descriptor, address):
        fields = [ctypes.c_int() for _ in range(9)]
        cudnn.call("cudnnGetTensor4dDescriptor", descriptor, *map(ctypes.byref, fields))
        dtype, *sizes = (field.value for field in fields)
        return device_array(address.value, _C_TYPES[dtype], sizes[:4], sizes[4:])

    def softmax(handle, algorithm, mode, alpha, x_descriptor, x, beta, y_descriptor, y):
        source, result = tensor(x_descriptor, x), tensor(y_descriptor, y)
        scalar = ctypes.POINTER(ctypes.c_double if source.dtype == np.float64 else ctypes.c_float)
        assert (ctypes.cast(alpha, scalar)[0], ctypes.cast(beta, scalar)[0]) == (1, 0)
        finish, axis = {1: np.asarray, 2: np.log}[algorithm], {0: (1, 2, 3), 1: 1}[mode]
        queue(
            handles[handle.value].stream,
            lambda: np.copyto(result, finish(_softmax(source.astype(float), axis)), "unsafe"),
        )
        return 0

    assert cudnn.c.cudnnSoftmaxForward
    monkeypatch.setattr(cudnn.c, "cudnnSoftmaxForward", softmax)
    monkeypatch.setattr(cudnn, "_handles", {})
    monkeypatch.setattr(frontend, "pygraph", Graph)
    monkeypatch.setattr(frontend, "create_handle", create_handle)
    monkeypatch.setattr(frontend, "set_stream", lambda handle, stream: setattr(handle, "stream", stream))
    # With no handle the frontend asks torch for a stream, and its CUDA build cannot start on the stand-in driver.
    monkeypatch.setattr("cudnn._pygraph._current_stream", lambda device: 0)


@pytest.fixture
def cudnn(monkeypatch):
    """With no GPU, `arch` is the one that the library plans for, and `barred` has each plan's barred engines."""
    try:
        loaded = library.load()
    except hidet.UnsupportedError as error:
        pytest.skip(str(error))
    seen = SimpleNamespace(arch="sm_80", barred=[])
    if gpu.simulated:
        _stand_in(loaded, seen, monkeypatch)
    lowerings._plan.cache_clear()
    with strict_memory():
        yield seen
