"""The driver API and NVRTC with nothing of the product in between, for the rig's own tests."""

import ctypes
import functools

import numpy as np
from cuda import pathfinder
from cuda.bindings import driver, nvrtc


class StatusError(Exception):
    pass


class _Checked:
    """`cu.MemAlloc(8)` calls cuMemAlloc, raises if it fails, and returns its results."""

    def __init__(self, module, prefix):
        self._module, self._prefix = module, prefix

    def __getattr__(self, name):
        def call(*arguments):
            status, *results = getattr(self._module, self._prefix + name)(*arguments)
            if status:
                raise StatusError(status.name)
            return results[0] if len(results) == 1 else results

        return call


cu, _nvrtc = _Checked(driver, "cu"), _Checked(nvrtc, "nvrtc")


def arch():
    names = (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR"))
    return "sm_" + "".join(str(cu.DeviceGetAttribute(getattr(driver.CUdevice_attribute, name), 0)) for name in names)


@functools.cache
def compile_cubin(source, *options):
    headers = pathfinder.find_nvidia_header_directory("cudart")
    encoded = [option.encode() for option in (f"-I{headers}", *options)]
    program = _nvrtc.CreateProgram(source.encode(), b"test.cu", 0, [], [])
    if nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)[0]:
        log = bytearray(_nvrtc.GetProgramLogSize(program))
        _nvrtc.GetProgramLog(program, log)
        raise AssertionError(log.decode())
    image = bytearray(_nvrtc.GetCUBINSize(program))
    _nvrtc.GetCUBIN(program, image)
    _nvrtc.DestroyProgram(program)
    return bytes(image)


def load(source):
    """A module of CUDA C, in which KERNEL starts the definition of a kernel."""
    options = f"-arch={arch()}", "-lineinfo", '-DKERNEL=extern "C" __global__ void'
    return cu.ModuleLoadData(compile_cubin(source, *options))


def upload(array):
    address = int(cu.MemAlloc(array.nbytes))
    cu.MemcpyHtoD(address, np.ascontiguousarray(array).ctypes.data, array.nbytes)
    cu.StreamSynchronize(0)
    return address


def download(address, count, dtype=np.int32):
    array = np.empty(count, dtype)
    cu.MemcpyDtoH(array.ctypes.data, address, array.nbytes)
    return array


def launch(module, name, *arguments, grid=1, block=1, shared=0, stream=0):
    """Queue a kernel. A Python integer is an address; any other argument is a NumPy scalar."""
    values = [np.array(argument, np.uint64 if type(argument) is int else None) for argument in arguments]
    pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
    extents = [n for extent in (grid, block) for n in (*np.atleast_1d(extent).tolist(), 1, 1)[:3]]
    cu.LaunchKernel(
        cu.ModuleGetFunction(module, name.encode()), *extents, shared, stream, ctypes.addressof(pointers), 0
    )


def run(module, name, *arguments, **options):
    """Run a kernel on copies of the arrays among its arguments, and return what they hold afterwards."""
    placed = [upload(each) if isinstance(each, np.ndarray) else each for each in arguments]
    launch(module, name, *placed, **options)
    arrays = [(each, address) for each, address in zip(arguments, placed, strict=True) if isinstance(each, np.ndarray)]
    results = [download(address, each.shape, each.dtype) for each, address in arrays]
    for _, address in arrays:
        cu.MemFree(address)
    return results
