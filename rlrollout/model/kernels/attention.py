"""Attention to keys where they lie in the cache, with no gathered copy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlrollout.model.kernels.logits import tanh

_KEY_BYTES_AT_ONCE = 1 << 13
_ENOUGH_PROGRAMS = 512  # to fill a GPU; with fewer, the keys are split among several
_WARPS, _STAGES = 4, 3


@triton.jit(do_not_specialize=["rows", "key_heads"])
def _kernel(
    query, key, value, query_index, key_index, mask, output, normalisers, rows, keys, keys_in_a_part, key_heads, scale,
    softcap: tl.constexpr, width: tl.constexpr, padded_width: tl.constexpr,
    block_rows: tl.constexpr, block_keys: tl.constexpr, group: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0).to(tl.int64)  # counts through each tile's key heads
    row = tl.program_id(1) * block_rows + tl.arange(0, block_rows)
    real, row = row < rows, tl.minimum(row, rows - 1)
    column = tl.arange(0, padded_width)[None, :]
    within = column < width
    source = tl.load(query_index + (head * rows + row) // group) * group + row % group
    queries = tl.load(query + source[:, None] * width + column, within, 0.0)
    mask += (head // key_heads * rows + row)[:, None] * keys
    peak = tl.full([block_rows], float("-inf"), tl.float32)
    total = tl.zeros([block_rows], tl.float32)
    sums = tl.zeros([block_rows, padded_width], tl.float32)
    first = tl.program_id(2) * keys_in_a_part
    for start in range(first, tl.minimum(keys, first + keys_in_a_part), block_keys):
        place = start + tl.arange(0, block_keys)
        cells = tl.load(key_index + head * keys + place, place < keys, 0)[:, None] * width + column
        scores = tl.dot(queries, tl.trans(tl.load(key + cells, within, 0.0)), input_precision="ieee") * scale
        if softcap is not None:
            scores = tanh(scores / softcap) * softcap
        hidden = tl.load(mask + place[None, :], place[None, :] < keys, -1.0) < 0
        scores = tl.where(hidden, -1e30, scores)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, kept = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        values = tl.load(value + cells, within, 0.0)
        sums = sums * kept[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        peak, total = higher, total * kept + tl.sum(weights, 1)
    target = (head * rows + row) * tl.num_programs(2) + tl.program_id(2)
    tl.store(output + target[:, None] * width + column, sums / total[:, None], real[:, None] & within)
    tl.store(normalisers + target, peak + tl.log(total), real)


@triton.jit(do_not_specialize=["rows", "parts"])
def _join_parts(
    partial, normalisers, output, rows, parts, width: tl.constexpr, padded_width: tl.constexpr, block_rows: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * block_rows + tl.arange(0, block_rows)[:, None]
    real, row = row < rows, tl.minimum(row, rows - 1)
    column = tl.arange(0, padded_width)[None, :]
    peak = tl.full([block_rows, 1], float("-inf"), tl.float32)
    total = tl.zeros([block_rows, 1], tl.float32)
    sums = tl.zeros([block_rows, padded_width], tl.float32)
    for part in range(parts):
        normaliser = tl.load(normalisers + row * parts + part)
        higher = tl.maximum(peak, normaliser)
        weight, kept = tl.exp(normaliser - higher), tl.exp(peak - higher)
        sums = sums * kept + weight * tl.load(partial + (row * parts + part) * width + column, column < width, 0.0)
        peak, total = higher, total * kept + weight
    tl.store(output + row * width + column, sums / total, real & (column < width))


def attend_in_place(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gather: tuple[Tensor, Tensor, Tensor],
    scale: float,
    softcap: float | None,
) -> Tensor:
    """As `model.attention._attend`, with no gradient."""
    query_index, key_index, mask = gather
    (tiles, _, rows, keys), width = mask.shape, key.shape[1]
    heads, padded_width = len(key_index) // keys, max(16, triton.next_power_of_2(width))
    block_rows = 32 if rows <= 32 or padded_width * query.itemsize > 256 else 64
    block_keys = min(128, max(16, _KEY_BYTES_AT_ONCE // (padded_width * query.itemsize)))
    row_blocks, key_blocks = triton.cdiv(rows, block_rows), triton.cdiv(keys, block_keys)
    blocks_in_a_part = max(4, triton.cdiv(key_blocks, max(1, _ENOUGH_PROGRAMS // (heads * row_blocks))))
    parts, output = triton.cdiv(key_blocks, blocks_in_a_part), query.new_empty(len(query_index), query.shape[1])
    normalisers = query.new_empty(heads * rows, parts, dtype=torch.float32)
    partial = output if parts == 1 else normalisers.new_empty(heads * rows, parts, width)
    with torch.cuda.device_of(query):
        _kernel[heads, row_blocks, parts](
            *(tensor.contiguous() for tensor in (query, key, value, query_index, key_index, mask)),
            partial, normalisers, rows, keys, blocks_in_a_part * block_keys, heads // tiles, scale,
            softcap, width, padded_width, block_rows, block_keys, query.shape[1] // width,
            num_warps=_WARPS, num_stages=_STAGES,
        )  # fmt: skip
        if parts > 1:
            _join_parts[(triton.cdiv(heads * rows, 8),)](
                partial, normalisers, output, heads * rows, parts, width, padded_width, 8
            )
    return output
