"""Matrix products, by the fastest means that this processor has."""

import platform
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import linear

from rlrollout.model import avx2

_TYPICAL_DECODE_ROWS = 64
_NARROWEST_ROUNDED_MODEL = 512  # narrower ones spend too little of their time on products to gain


@cache
def has_onednn(dtype: torch.dtype) -> bool:
    on_x86 = platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
    return on_x86 and (dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()))


@cache
def avoids_mkl() -> bool:
    """In float32 PyTorch calls MKL, which is the faster library, except that it leaves AMD's AVX-512 unused."""
    wide = has_onednn(torch.float32) and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and sys.platform == "linux" and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def _ours_are_faster(weight: Tensor) -> bool:
    """With AVX-512, the libraries have wider vectors than our kernels."""
    narrow = weight.is_cpu and torch.backends.cpu.get_cpu_capability() == "AVX2"
    return narrow and avx2.serves(weight.dtype, weight.shape[1])


def _onednn_product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return outputs


class Products:
    """In the operands' own type."""

    def __call__(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """inputs @ weight.T"""
        by_onednn = inputs.is_cpu and inputs.dtype == torch.float32 and avoids_mkl()
        return (_onednn_product if by_onednn else linear)(inputs, weight, bias)

    def add(self, total: Tensor, inputs: Tensor, weight: Tensor) -> None:
        if total.dtype != inputs.dtype or (total.is_cpu and total.dtype == torch.float32 and avoids_mkl()):
            total += self(inputs, weight)
        else:
            total.addmm_(inputs, weight.T)

    def is_slow(self, inputs: Tensor) -> bool:
        """Whether a result is worth its memory, to save computing it again."""
        return inputs.is_cpu and inputs.dtype == torch.float32

    def for_decoding(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        """The product by a copy of `weight` that is laid out for a few rows. It needs `has_onednn`."""
        if _ours_are_faster(weight):
            from rlrollout.model.avx2.product import streamed_product

            return partial(streamed_product, weight=weight.clone(memory_format=torch.contiguous_format))
        return partial(_onednn_product, weight=torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_DECODE_ROWS))


def choose_products(embeddings: Tensor, may_round: bool) -> Products:
    if may_round and embeddings.shape[1] >= _NARROWEST_ROUNDED_MODEL and _ours_are_faster(embeddings):
        from rlrollout.model.rounded_products import RoundedProducts

        return RoundedProducts()
    return Products()
