"""A stand-in for the CUDA driver. Each function `cuName` of these modules is the driver's function of that name."""

import ctypes

from . import calls, devices, graphs, kernels, memory, streams, tensor_maps
from .calls import state
from .streams import drain, recover

__all__ = ["drain", "install", "recover", "state"]

_FUNCTIONS = {
    name: function
    for module in (devices, graphs, kernels, memory, streams, tensor_maps)
    for name, function in vars(module).items()
    if isinstance(function, calls.EntryPoint)
}
# Names whose arguments change from this version on.
_REVISED = {"cuCtxSynchronize": 13000, "cuCtxGetDevice": 13000}


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)
def _look_up(symbol, version):
    name = symbol.decode()
    known = name in _FUNCTIONS and version < _REVISED.get(name, version + 1)
    return _FUNCTIONS[name].address() if known else None


def install() -> None:
    slot = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "rig_look_up")
    slot.value = ctypes.cast(_look_up, ctypes.c_void_p).value
