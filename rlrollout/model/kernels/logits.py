"""The passes over raw logits: two for the learner, and one for the sampler."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS_AT_ONCE = 2048


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _transform(raw, softcap: tl.constexpr, temperature):
    logits = raw.to(tl.float32)
    if softcap is not None:
        logits = tanh(logits / softcap) * softcap
    return logits * (1 / temperature)


@triton.jit
def _logsumexp(raw, results, width, temperature, softcap: tl.constexpr, block: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    peak, total = -1e30, 0.0
    for start in range(0, width, block):
        column = start + tl.arange(0, block)
        logits = _transform(tl.load(raw + row * width + column, column < width, 0.0), softcap, temperature)
        logits = tl.where(column < width, logits, float("-inf"))
        higher = tl.maximum(peak, tl.max(logits))
        peak, total = higher, total * tl.exp(peak - higher) + tl.sum(tl.exp(logits - higher))
    tl.store(results + row, peak + tl.log(total))


@triton.jit
def _gradient(raw, normalisers, upstream, targets, width, temperature, softcap: tl.constexpr, block: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    logits = _transform(tl.load(raw + row * width + column, column < width, 0.0), softcap, temperature)
    chosen = tl.where(column == tl.load(targets + row), 1.0, 0.0)
    gradient = (chosen - tl.exp(logits - tl.load(normalisers + row))) * tl.load(upstream + row)
    if softcap is not None:
        capped = logits * (temperature / softcap)
        gradient *= 1 - capped * capped
    tl.store(raw + row * width + column, gradient, column < width)


@triton.jit
def _block_logsumexps(
    raw, temperatures, results, width, softcap: tl.constexpr, blocks: tl.constexpr, block: tl.constexpr
):
    row, own = tl.program_id(0).to(tl.int64), tl.program_id(1) * blocks + tl.arange(0, blocks)
    column, count = own[:, None] * block + tl.arange(0, block)[None, :], tl.cdiv(width, block)
    logits = _transform(tl.load(raw + row * width + column, column < width, 0.0), softcap, tl.load(temperatures + row))
    logits = tl.where(column < width, logits, -1e30)
    peak = tl.max(logits, 1)
    tl.store(results + row * count + own, peak + tl.log(tl.sum(tl.exp(logits - peak[:, None]), 1)), own < count)


def block_logsumexps(raw: Tensor, softcap: float | None, temperatures: Tensor, block: int) -> Tensor:
    """Of each `block` columns of each row, at the row's own temperature."""
    (rows, width), blocks = raw.shape, _COLUMNS_AT_ONCE // block
    results = raw.new_empty(rows, triton.cdiv(width, block), dtype=torch.float32)
    with torch.cuda.device_of(raw):
        _block_logsumexps[rows, triton.cdiv(width, _COLUMNS_AT_ONCE)](
            raw, temperatures.contiguous(), results, width, softcap, blocks, block
        )
    return results


def logsumexp(raw: Tensor, softcap: float | None, temperature: float) -> Tensor:
    results = raw.new_empty(len(raw), 1, dtype=torch.float32)
    with torch.cuda.device_of(raw):
        _logsumexp[(len(raw),)](raw, results, raw.shape[1], float(temperature), softcap, _COLUMNS_AT_ONCE)
    return results


def gradient(
    raw: Tensor, normalisers: Tensor, upstream: Tensor, targets: Tensor, softcap: float | None, temperature: float
) -> Tensor:
    """Overwrites `raw`."""
    with torch.cuda.device_of(raw):
        _gradient[len(raw), triton.cdiv(raw.shape[1], _COLUMNS_AT_ONCE)](
            raw, normalisers, upstream, targets, raw.shape[1], float(temperature), softcap, _COLUMNS_AT_ONCE
        )
    return raw
