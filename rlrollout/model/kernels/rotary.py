"""Rotary position embedding, of queries and keys in one launch."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_HEADS_AT_ONCE = 16


@triton.jit
def _turn_heads(inputs, outputs, cos, sin, cells, real, half: tl.constexpr):
    first, second = tl.load(inputs + cells, real).to(tl.float32), tl.load(inputs + cells + half, real).to(tl.float32)
    tl.store(outputs + cells, first * cos - second * sin, real)
    tl.store(outputs + cells + half, second * cos + first * sin, real)


@triton.jit
def _kernel(
    query, key, new_query, new_key, cos, sin, query_stride, key_stride, query_size, key_size,
    direction: tl.constexpr, half: tl.constexpr, padded_half: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, padded_half)[None, :]
    cells, within = (tl.program_id(1) * block + tl.arange(0, block))[:, None] * 2 * half + column, column < half
    cosines = tl.load(cos + token * 2 * half + column, within)  # the second half repeats the first
    sines = tl.load(sin + token * 2 * half + column, within).to(tl.float32) * direction
    query, new_query = query + token * query_stride, new_query + token * query_size
    key, new_key = key + token * key_stride, new_key + token * key_size
    _turn_heads(query, new_query, cosines, sines, cells, within & (cells < query_size), half)
    _turn_heads(key, new_key, cosines, sines, cells, within & (cells < key_size), half)


def _turn(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, direction: int) -> tuple[Tensor, Tensor]:
    """The first two are [1, heads, tokens, width]."""
    _, heads, tokens, width = query.shape
    rows = [each.transpose(1, 2).reshape(tokens, -1) for each in (query, key)]
    rows = [each if each.stride(1) == 1 else each.contiguous() for each in rows]
    outputs = [each.new_empty(each.shape) for each in rows]
    with torch.cuda.device_of(query):
        _kernel[tokens, triton.cdiv(heads, _HEADS_AT_ONCE)](
            *rows, *outputs, cos.contiguous(), sin.contiguous(),
            *(each.stride(0) for each in rows), *(each.shape[1] for each in rows),
            direction, width // 2, triton.next_power_of_2(width // 2), _HEADS_AT_ONCE,
        )  # fmt: skip
    query, key = (each.view(1, tokens, -1, width).transpose(1, 2) for each in outputs)
    return query, key


class Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _turn(query, key, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_turn(gradients[0], gradients[1], cos, sin, -1), None, None
