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
_NARROWEST_ROUNDED_MODEL, _NARROWEST_ROUNDED_WEIGHT = 512, 64  # below these, rounding costs what it saves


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


class RoundedProducts(Products):
    """Float32 operands are rounded to 16-bit integers, which is a few times as precise as bfloat16.

    A row's result does not depend on the other rows, so the sampler and the learner round alike.
    """

    def __call__(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        from rlrollout.model.avx2.integer_product import integer_product, pack

        if not self._serves(weight):
            return super().__call__(inputs, weight, bias)
        outputs = integer_product(inputs, pack(weight))
        return outputs if bias is None else outputs.add_(bias)

    def add(self, total: Tensor, inputs: Tensor, weight: Tensor) -> None:
        from rlrollout.model.avx2.integer_product import integer_product, pack

        if self._serves(weight) and total.is_contiguous():
            integer_product(inputs, pack(weight), total)
        else:
            super().add(total, inputs, weight)

    def is_slow(self, inputs: Tensor) -> bool:
        return False

    def for_decoding(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        from rlrollout.model.avx2.integer_product import integer_product, pack

        return partial(integer_product, weight=pack(weight)) if self._serves(weight) else super().for_decoding(weight)

    def _serves(self, weight: Tensor) -> bool:
        from rlrollout.model.avx2.integer_product import COLUMNS

        wide = min(weight.shape) >= _NARROWEST_ROUNDED_WEIGHT
        return wide and len(weight) % COLUMNS == 0 and weight.dtype == torch.float32


def choose_products(embeddings: Tensor, may_round: bool) -> Products:
    gains = embeddings.shape[1] >= _NARROWEST_ROUNDED_MODEL and _ours_are_faster(embeddings)
    return RoundedProducts() if may_round and gains else Products()
