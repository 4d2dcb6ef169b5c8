"""Kernels for float32 tensors, which LLVM compiles with no C compiler. Import one only if it `serves`."""

import ctypes
import sys
from functools import cache

import torch

LANES = 8


@cache
def serves(dtype: torch.dtype, width: int) -> bool:
    """They run on PyTorch's own OpenMP threads."""
    on_avx2 = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return on_avx2 and dtype == torch.float32 and width % LANES == 0 and hasattr(ctypes.CDLL(None), "GOMP_parallel")
