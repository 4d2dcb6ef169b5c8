"""Matrix products whose float32 operands are rounded to 16-bit integers. Import it only where `avx2.serves`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rlrollout.model.avx2.integer_product import COLUMNS, integer_product, pack
from rlrollout.model.products import Products

_NARROWEST_WEIGHT = 64  # below this, rounding costs what it saves


def _serves(weight: Tensor) -> bool:
    return min(weight.shape) >= _NARROWEST_WEIGHT and len(weight) % COLUMNS == 0 and weight.dtype == torch.float32


class RoundedProducts(Products):
    """A row's result does not depend on the other rows, so the sampler and the learner round alike."""

    def __call__(self, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not _serves(weight):
            return super().__call__(inputs, weight, bias)
        outputs = integer_product(inputs, pack(weight))
        return outputs if bias is None else outputs.add_(bias)

    def add(self, total: Tensor, inputs: Tensor, weight: Tensor) -> None:
        if _serves(weight) and total.is_contiguous():
            integer_product(inputs, pack(weight), total)
        else:
            super().add(total, inputs, weight)

    def is_slow(self, inputs: Tensor) -> bool:
        return False

    def for_decoding(self, weight: Tensor) -> Callable[[Tensor], Tensor]:
        return partial(integer_product, weight=pack(weight)) if _serves(weight) else super().for_decoding(weight)
