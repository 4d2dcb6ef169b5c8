"""Rotary position embedding, of queries and keys in one launch."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_CELLS_AT_ONCE = 512


@triton.jit
def _turn_cells(inputs, outputs, cos, sin, cell, size, width: tl.constexpr, direction: tl.constexpr):
    column, real = cell % width, cell < size
    partner = cell - column + (column + width // 2) % width
    own, other = tl.load(inputs + cell, real).to(tl.float32), tl.load(inputs + partner, real).to(tl.float32)
    turned = tl.where(column < width // 2, -direction, direction) * other * tl.load(sin + column)
    tl.store(outputs + cell, own * tl.load(cos + column) + turned, real)


@triton.jit
def _kernel(
    query, key, new_query, new_key, cos, sin, query_stride, key_stride, query_size, key_size,
    width: tl.constexpr, direction: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    token, cell = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    cos, sin = cos + token * width, sin + token * width
    query, key = query + token * query_stride, key + token * key_stride
    _turn_cells(query, new_query + token * query_size, cos, sin, cell, query_size, width, direction)
    _turn_cells(key, new_key + token * key_size, cos, sin, cell, key_size, width, direction)


def _turn(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, direction: int) -> tuple[Tensor, Tensor]:
    """The first two are [1, heads, tokens, width]."""
    tokens, width = query.shape[2:]
    rows = [each.transpose(1, 2).reshape(tokens, -1) for each in (query, key)]
    rows = [each if each.stride(1) == 1 else each.contiguous() for each in rows]
    outputs = [each.new_empty(each.shape) for each in rows]
    with torch.cuda.device_of(query):
        _kernel[tokens, triton.cdiv(rows[0].shape[1], _CELLS_AT_ONCE)](
            *rows, *outputs, cos.contiguous(), sin.contiguous(),
            *(each.stride(0) for each in rows), *(each.shape[1] for each in rows), width, direction, _CELLS_AT_ONCE,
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
