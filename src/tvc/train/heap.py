"""Each step frees and takes the same gigabytes. Fetching them from the system anew costs a CPU a tenth of its time."""

import ctypes
import gc
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

# glibc's parameters, and the values that it starts with or soon reaches by itself.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_USUAL = {_TRIM_THRESHOLD: 64 * 2**20, _MMAP_THRESHOLD: 32 * 2**20, _MMAP_MAX: 65_536}


@contextmanager
def keeping_freed_memory(wanted: bool) -> Iterator[None]:
    if not wanted or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    _prefer_huge_pages(libc, psutil.virtual_memory().available // 2)
    try:
        yield
    finally:
        for parameter, value in _USUAL.items():
            libc.mallopt(parameter, value)
        gc.collect()
        libc.malloc_trim(0)


def _prefer_huge_pages(libc: ctypes.CDLL, size: int) -> None:
    """For the heap's next `size` bytes. They take no memory until they are used."""
    libc.valloc.restype = ctypes.c_void_p
    start = ctypes.c_void_p(libc.valloc(ctypes.c_size_t(size)))
    libc.madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    libc.free(start)
