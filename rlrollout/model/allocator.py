"""Keeps freed memory in the process, on huge pages, where a training step can use it again without page faults."""

import ctypes
import mmap
import os
import platform
from functools import cache
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    from torch import Tensor

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_MOST_RESERVED = 32 << 30
_KERNELS_KEPT = 160
_HUGE_NUMBERS = 1 << 23


def is_huge(tensor: "Tensor") -> bool:
    """Keep such a tensor and overwrite it. Once freed, small blocks split its place, and the heap grows each step."""
    return tensor.is_cpu and tensor.numel() > _HUGE_NUMBERS


@cache
def reuse_freed_memory() -> None:
    """Call before starting threads: glibc gives each its own arena, which returns large blocks regardless."""
    # oneDNN keeps a kernel for each shape. Trees seldom repeat one, and the kept ones split the heap's free space.
    for cache_size in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache_size, str(_KERNELS_KEPT))
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_ARENA_MAX, 1)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    _reserve_huge_pages(libc)


def give_back_freed_memory() -> None:
    """When a run ends, and its process may go on to other work."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(ctypes.c_size_t(0))
        _reserve_huge_pages(libc)


def _reserve_huge_pages(libc: ctypes.CDLL) -> None:
    """This grows the heap's address range only. A page is taken when it is first used."""
    size = min(_MOST_RESERVED, psutil.virtual_memory().available // 2)
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
