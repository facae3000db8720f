"""Arrays that end, or begin, at a page which may not be touched. A kernel that strays outside one crashes."""

import ctypes
import mmap

import numpy as np


def fenced(array, *, at_end=True):
    page = mmap.PAGESIZE
    span = -(-array.nbytes // page) * page
    block = np.frombuffer(mmap.mmap(-1, span + 2 * page), np.uint8)
    for offset in 0, page + span:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(block.ctypes.data + offset), ctypes.c_size_t(page), 0) == 0
    start = page + (span - array.nbytes if at_end else 0)
    copy = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
