"""Work that a plan hands back to Python: the record of the `register_host_function` hook."""

import ctypes
from collections.abc import Callable

import numpy as np
from attrs import frozen

from hidet_core.plugin.registry import Hook
from hidet_core.tensor.device import HOST, Device
from hidet_core.tensor.storage import Storage


@frozen
class HostFunction:
    """`function(inputs, outputs, **attributes)` fills the tensors `outputs`. All are its own, to keep if it likes."""

    name: str
    function: Callable[..., object]
    priority: int = 0


HOST_FUNCTIONS = Hook.of("register_host_function", HostFunction)


def find_host_function(name: str) -> HostFunction:
    """The host function that a plugin has registered under `name`."""
    return HOST_FUNCTIONS.find("registers the host function", name).record


def borrow(address: int | None, nbytes: int, device: Device) -> Storage:
    """Memory that a run owns."""
    if device != HOST:
        return Storage(device, address or 0, nbytes, None)
    if not nbytes:
        return Storage.of(np.empty(0, np.uint8))
    return Storage.of(np.frombuffer(memoryview((ctypes.c_ubyte * nbytes).from_address(address or 0)), np.uint8))
