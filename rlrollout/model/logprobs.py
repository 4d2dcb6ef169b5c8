"""Log-probs of chosen tokens, a block of the vocabulary at a time, so that no tokens-by-vocabulary tensor exists."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlrollout.model.lean_layers import product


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

    def slope(self, logits: Tensor) -> Tensor | None:
        """The soft cap's derivative, given the transform's result."""
        return 1 - (logits * (self.temperature / self.softcap)).square() if self.softcap else None


def token_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, transform: LogitTransform, block_logits: int | None = None
) -> Tensor:
    """At most `block_logits` logits exist at once, in the forward pass and in the backward pass.

    The backward pass adds straight to `weight.grad`, since a second tensor of that size would set the peak of memory.
    """
    block_logits = block_logits or 1 << (26 if hidden.is_cuda else 20)
    width = max(1, block_logits // len(hidden))
    width = 1 << (width.bit_length() - 1)
    logprobs: Tensor = _TokenLogprobs.apply(hidden, weight, targets, transform, width)  # type: ignore[no-untyped-call]
    return logprobs


def _blocks(
    hidden: Tensor, weight: Tensor, targets: Tensor, transform: LogitTransform, width: int
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """For each block: its rows of `weight`, its logits, each target's column, and whether the target is in it."""
    for start in range(0, len(weight), width):
        rows = slice(start, start + width)
        logits = transform(product(hidden, weight[rows]))
        columns = targets[:, None] - start
        clamped = columns.clamp(0, logits.shape[1] - 1)
        yield rows, logits, clamped, clamped == columns


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, transform: LogitTransform, width: int
    ) -> Tensor:
        chosen = torch.zeros(len(hidden), 1, device=hidden.device)
        normaliser = torch.full_like(chosen, -torch.inf)
        for _, logits, columns, inside in _blocks(hidden, weight, targets, transform, width):
            chosen = torch.where(inside, logits.gather(1, columns), chosen)
            peak = logits.amax(1, keepdim=True)
            normaliser = torch.logaddexp(normaliser, logits.sub_(peak).exp_().sum(1, keepdim=True).log_() + peak)
        ctx.save_for_backward(hidden, weight, targets, normaliser)
        ctx.transform, ctx.width = transform, width
        return (chosen - normaliser)[:, 0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, targets, normaliser = ctx.saved_tensors
        upstream = gradients[0][:, None] / ctx.transform.temperature
        hidden_gradient = torch.zeros_like(hidden, dtype=torch.float32)
        if ctx.needs_input_grad[1] and weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        for rows, logits, columns, inside in _blocks(hidden, weight, targets, ctx.transform, ctx.width):
            slope = ctx.transform.slope(logits)
            block = logits.sub_(normaliser).exp_().mul_(-upstream).scatter_add_(1, columns, upstream * inside)
            block = (block if slope is None else block.mul_(slope)).to(hidden.dtype)
            hidden_gradient += product(block, weight[rows].T)
            if ctx.needs_input_grad[1]:
                weight.grad[rows] += product(block.T, hidden.T)
        return hidden_gradient.to(hidden.dtype), None, None, None, None
