"""Log-probs of chosen tokens, a block of the vocabulary at a time, so that no large tensor of logits exists."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlrollout.model import kernels
from rlrollout.model.products import Products

_MOST_KEPT = 1 << 26  # logits that may be kept for the backward pass, instead of being computed again


@dataclass(frozen=True)
class LogitTransform:
    """What lies between the output layer and the softmax."""

    softcap: float | None = None
    temperature: float = 1.0

    def __call__(self, raw: Tensor) -> Tensor:
        """May overwrite `raw`."""
        logits = raw.float()
        if self.softcap:
            logits = logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits if self.temperature == 1 else logits.div_(self.temperature)

    def logsumexp(self, raw: Tensor) -> Tensor:
        """Of each row. May overwrite `raw`."""
        if kernels.available(raw.device):
            from rlrollout.model.kernels.logits import logsumexp

            return logsumexp(raw, self.softcap, self.temperature)
        logits = self(raw)
        peak = logits.amax(1, keepdim=True)
        return logits.sub_(peak).exp_().sum(1, keepdim=True).log_() + peak

    def gradient(self, raw: Tensor, normaliser: Tensor, upstream: Tensor, columns: Tensor) -> Tensor:
        """By `raw`, which it may overwrite, of the log-probs of `columns`. Those may lie outside this block."""
        upstream = upstream / self.temperature
        if kernels.available(raw.device) and columns.shape[1] == 1:
            from rlrollout.model.kernels.logits import gradient

            return gradient(raw, normaliser, upstream, columns, self.softcap, self.temperature)
        logits, clamped = self(raw), columns.clamp(0, raw.shape[1] - 1)
        slope = 1 - (logits * (self.temperature / self.softcap)).square() if self.softcap else None
        block = logits.sub_(normaliser).exp_().mul_(-upstream.sum(1, keepdim=True))
        block.scatter_add_(1, clamped, upstream * (clamped == columns))
        return (block if slope is None else block.mul_(slope)).to(raw.dtype)


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    transform: LogitTransform,
    product: Products,
    block_logits: int | None = None,
) -> Tensor:
    """Of one target for each row, or of several. A block has at most `block_logits` logits.

    The backward pass adds straight to `weight.grad`, since a second tensor of that size would set the peak of memory.
    """
    width = _block_width(hidden, block_logits)
    logprobs: Tensor = _TokenLogprobs.apply(hidden, weight, targets.view(len(hidden), -1), transform, product, width)
    return logprobs.view_as(targets)


def likeliest_tokens(hidden: Tensor, weight: Tensor, count: int, product: Products) -> Tensor:
    logits, tokens = hidden.new_empty(len(hidden), 0), hidden.new_empty(len(hidden), 0, dtype=torch.long)
    for start in range(0, len(weight), width := _block_width(hidden, None)):
        raw = product(hidden, weight[start : start + width])
        best = raw.topk(min(count, raw.shape[1]))
        logits, tokens = torch.cat([logits, best.values], 1), torch.cat([tokens, best.indices + start], 1)
        logits, places = logits.topk(min(count, logits.shape[1]))
        tokens = tokens.gather(1, places)
    return tokens


def _block_width(hidden: Tensor, block_logits: int | None) -> int:
    block_logits = block_logits or 1 << (27 if hidden.is_cuda else 20)
    width = max(1, block_logits // max(len(hidden), hidden.shape[1]))  # a block of `weight.grad` is no larger
    return 1 << (width.bit_length() - 1)


def _blocks(
    hidden: Tensor, weight: Tensor, targets: Tensor, product: Products, width: int
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each block: its rows of `weight`, its raw logits, and each target's column, counted from its first."""
    for start in range(0, len(weight), width):
        rows = slice(start, start + width)
        yield rows, product(hidden, weight[rows]), targets - start


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        transform: LogitTransform,
        product: Products,
        width: int,
    ) -> Tensor:
        chosen = torch.zeros(targets.shape, device=hidden.device)
        normaliser = torch.full_like(chosen[:, :1], -torch.inf)
        keeps = ctx.needs_input_grad[0] and product.is_slow(hidden) and len(hidden) * len(weight) <= _MOST_KEPT
        ctx.kept, scratch = [], hidden.new_empty(len(hidden) * width if keeps else 0)
        for rows, raw, columns in _blocks(hidden, weight, targets, product, width):
            if keeps:
                ctx.kept.append((rows, raw, columns))
                raw = scratch[: raw.numel()].view_as(raw).copy_(raw)
            clamped = columns.clamp(0, raw.shape[1] - 1)
            chosen = torch.where(clamped == columns, raw.gather(1, clamped), chosen)
            normaliser = torch.logaddexp(normaliser, transform.logsumexp(raw))
        ctx.save_for_backward(hidden, weight, targets, normaliser)
        ctx.transform, ctx.product, ctx.width = transform, product, width
        return transform(chosen) - normaliser

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, normaliser = ctx.saved_tensors
        hidden_gradient = torch.zeros_like(hidden, dtype=torch.float32)
        if ctx.needs_input_grad[1] and weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        kept, ctx.kept = ctx.kept, []
        for rows, raw, columns in kept or _blocks(hidden, weight, targets, ctx.product, ctx.width):
            block = ctx.transform.gradient(raw, normaliser, gradients[0], columns)
            ctx.product.add(hidden_gradient, block, weight[rows].T)
            if ctx.needs_input_grad[1]:
                ctx.product.add(weight.grad[rows], block.T, hidden.T)
        return hidden_gradient.to(hidden.dtype), None, None, None, None, None
