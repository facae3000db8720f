"""Running on another library's OpenMP threads. Two pools that each spin while idle would take the cores in turn."""

import ctypes
import os
from ctypes import Array, c_void_p

# In the order of `hidet_openmp` in pool.h. GNU's, LLVM's and Intel's runtimes all have them.
_FUNCTIONS = ("GOMP_parallel", "omp_get_thread_num", "omp_get_max_threads", "omp_set_num_threads")
_PAUSE_SOFT = 1

_runtimes: dict[tuple[int | None, ...], "Array[c_void_p]"] = {}


def openmp_of(library: object) -> "Array[c_void_p] | None":
    """The runtime that a shared library is linked with, if there is one."""
    if not isinstance(library, ctypes.CDLL) or not all(hasattr(library, name) for name in _FUNCTIONS):
        return None
    addresses = tuple(ctypes.cast(getattr(library, name), c_void_p).value for name in _FUNCTIONS)
    if addresses not in _runtimes:
        _runtimes[addresses] = (c_void_p * len(addresses))(*addresses)
        # A forked child would wait for ever for GNU's threads, unless they have been dismissed.
        if pause := getattr(library, "omp_pause_resource_all", None):
            os.register_at_fork(before=lambda: pause(_PAUSE_SOFT))
    return _runtimes[addresses]
