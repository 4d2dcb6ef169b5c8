"""Rotary position embedding."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _kernel(inputs, cos, sin, outputs, size, width: tl.constexpr, direction: tl.constexpr, block: tl.constexpr):
    token, cell = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    column, real = cell % width, cell < size
    first_half = column < width // 2
    own = tl.load(inputs + token * size + cell, real).to(tl.float32)
    partner = tl.load(inputs + token * size + cell + tl.where(first_half, 1, -1) * (width // 2), real).to(tl.float32)
    turned = tl.where(first_half, -direction, direction) * partner * tl.load(sin + token * width + column)
    tl.store(outputs + token * size + cell, own * tl.load(cos + token * width + column) + turned, real)


def _turn(inputs: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """`inputs` is [1, heads, tokens, width]."""
    by_token = inputs.transpose(1, 2).contiguous()
    outputs, (_, tokens, heads, width), block = torch.empty_like(by_token), by_token.shape, 512
    with torch.cuda.device_of(inputs):
        _kernel[tokens, triton.cdiv(heads * width, block)](
            by_token, cos.contiguous(), sin.contiguous(), outputs, heads * width, width, direction, block
        )
    return outputs.transpose(1, 2)


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(inputs, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _turn(gradients[0], cos, sin, -1), None, None


def apply_rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _Rotary.apply(query, cos, sin), _Rotary.apply(key, cos, sin)
