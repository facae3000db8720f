"""Initialisation, devices, contexts and the names of errors."""

import ctypes
import functools
import os

from cuda.bindings.driver import CUdevice_attribute, CUresult

from tests.cuda_rig.settings import ARCHITECTURES, settings

from .calls import (
    Context,
    Int,
    Out,
    Pointer,
    Size,
    Unsigned,
    current,
    entry,
    look_up,
    new_handle,
    require,
    state,
    thread,
)


def attributes() -> dict[str, int]:
    multiprocessors, threads, blocks, shared = ARCHITECTURES[settings.arch]
    return {
        "COMPUTE_CAPABILITY_MAJOR": int(settings.arch[3:-1]),
        "COMPUTE_CAPABILITY_MINOR": int(settings.arch[-1]),
        "MULTIPROCESSOR_COUNT": multiprocessors,
        "WARP_SIZE": 32,
        "MAX_THREADS_PER_BLOCK": 1024,
        "MAX_THREADS_PER_MULTIPROCESSOR": threads,
        "MAX_BLOCKS_PER_MULTIPROCESSOR": blocks,
        "MAX_BLOCK_DIM_X": 1024,
        "MAX_BLOCK_DIM_Y": 1024,
        "MAX_BLOCK_DIM_Z": 64,
        "MAX_GRID_DIM_X": 2**31 - 1,
        "MAX_GRID_DIM_Y": 65535,
        "MAX_GRID_DIM_Z": 65535,
        "MAX_REGISTERS_PER_BLOCK": 65536,
        "MAX_REGISTERS_PER_MULTIPROCESSOR": 65536,
        "MAX_SHARED_MEMORY_PER_BLOCK": 48 << 10,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": (shared - 1) << 10,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": shared << 10,
        "RESERVED_SHARED_MEMORY_PER_BLOCK": 1 << 10,
        "TOTAL_CONSTANT_MEMORY": 64 << 10,
        "L2_CACHE_SIZE": 4 << 20,
        "UNIFIED_ADDRESSING": 1,
        "CAN_MAP_HOST_MEMORY": 1,
        "MEMORY_POOLS_SUPPORTED": 1,
        "CONCURRENT_KERNELS": 1,
        "INTEGRATED": 0,
    }


def valid(device: int) -> int:
    require(0 <= device < settings.devices, "INVALID_DEVICE", f"there is no device {device}")
    return device


@functools.cache
def primary(device: int) -> int:
    return new_handle(Context(device))


@functools.cache
def _lasting(text: str):
    return ctypes.create_string_buffer(text.encode())


def _status_name(status: int) -> str:
    require(status in CUresult.__members__.values(), "INVALID_VALUE", f"{status} is not a status")
    return CUresult(status).name


@entry(needs="nothing")
def cuGetErrorName(status: Int, name: Out(Pointer)):
    name[0] = ctypes.addressof(_lasting(_status_name(status)))


@entry(needs="nothing")
def cuGetErrorString(status: Int, text: Out(Pointer)):
    text[0] = ctypes.addressof(_lasting(_status_name(status).removeprefix("CUDA_ERROR_").replace("_", " ").lower()))


@entry(needs="nothing")
def cuDriverGetVersion(version: Out(Int)):
    version[0] = 13000


@entry(needs="nothing")
def cuInit(flags: Unsigned):
    require(flags == 0, "INVALID_VALUE", "the flags must be 0")
    require(settings.devices, "NO_DEVICE", "there is no device")
    require(state.process in (None, os.getpid()), "NOT_INITIALIZED", "CUDA does not survive a fork")
    state.process = os.getpid()


@entry(needs="init")
def cuDeviceGetCount(count: Out(Int)):
    count[0] = settings.devices


@entry(needs="init")
def cuDeviceGet(device: Out(Int), ordinal: Int):
    device[0] = valid(ordinal)


@entry(needs="init")
def cuDeviceGetName(name: Pointer, length: Int, device: Int):
    valid(device)
    text = f"PTX simulator ({settings.arch})".encode()[: length - 1] + b"\0"
    ctypes.memmove(name, text, len(text))


@entry(needs="init")
def cuDeviceGetPCIBusId(bus_id: Pointer, length: Int, device: Int):
    valid(device)
    text = f"0000:{device + 1:02x}:00.0".encode()[: length - 1] + b"\0"
    ctypes.memmove(bus_id, text, len(text))


@entry(needs="init")
def cuDeviceTotalMem(size: Out(Size), device: Int):
    valid(device)
    size[0] = settings.memory


@entry(needs="init")
def cuDeviceGetAttribute(value: Out(Int), attribute: Int, device: Int):
    valid(device)
    name = CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")
    require(name in attributes(), "NOT_SUPPORTED", f"the rig does not know the attribute {name}")
    value[0] = attributes()[name]


@entry(needs="init")
def cuDevicePrimaryCtxRetain(context: Out(Pointer), device: Int):
    context[0] = primary(valid(device))
    look_up(context[0], Context).retained += 1


@entry(needs="init")
def cuDevicePrimaryCtxRelease(device: Int):
    context = look_up(primary(valid(device)), Context)
    require(context.retained, "INVALID_CONTEXT", "the context is not retained")
    context.retained -= 1


@entry(needs="init")
def cuDevicePrimaryCtxGetState(device: Int, flags: Out(Unsigned), active: Out(Int)):
    flags[0], active[0] = 0, look_up(primary(valid(device)), Context).retained > 0


def _push(context: int) -> None:
    require(isinstance(state.objects.get(context), Context), "INVALID_CONTEXT", f"{context:#x} is not a context")
    thread.contexts.append(context)


@entry(needs="init")
def cuCtxSetCurrent(context: Pointer):
    del thread.contexts[-1:]
    if context:
        _push(context)


@entry(needs="init")
def cuCtxPushCurrent(context: Pointer):
    _push(context)


@entry(needs="init")
def cuCtxPopCurrent(context: Out(Pointer)):
    require(thread.contexts, "INVALID_CONTEXT", "this thread has no current context")
    context[0] = thread.contexts.pop()


@entry(needs="init")
def cuCtxGetCurrent(context: Out(Pointer)):
    context[0] = thread.contexts[-1] if thread.contexts else 0


@entry
def cuCtxGetDevice(device: Out(Int)):
    device[0] = current().device
