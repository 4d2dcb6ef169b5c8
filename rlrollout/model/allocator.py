"""Keeps freed memory in the process, on huge pages, where a training step can use it again without page faults."""

import ctypes
import mmap
import platform
from functools import cache

import psutil

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_MOST_RESERVED = 32 << 30


@cache
def reuse_freed_memory() -> None:
    """Call before starting threads: glibc gives each its own arena, which returns large blocks regardless."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_ARENA_MAX, 1)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    # This grows the heap's address range only. A page is taken when it is first used.
    size = min(_MOST_RESERVED, psutil.virtual_memory().available // 2)
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
