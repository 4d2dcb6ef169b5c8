"""Draws tokens by inverting each row's distribution at the sequence's own random number, so no row affects another."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from rlrollout.sampler.scheduler import Sequence

_BLOCK = 128


class Draws(NamedTuple):
    """The chance in the next `steps` tokens of some sequences."""

    shares: Tensor  # [steps, rows], above 0 and at most 1
    temperatures: Tensor
    kinds: frozenset[str]  # which passes over the logits are needed

    @classmethod
    def of(cls, sequences: list[Sequence], device: torch.device, steps: int = 1, padding: int = 0) -> Self:
        shares = [(1 - sequence.random.random(steps)).tolist() for sequence in sequences] + [[1.0] * steps] * padding
        temperatures = [sequence.request.temperature for sequence in sequences]
        return cls(
            torch.tensor(shares, dtype=torch.float64, device=device).T,
            torch.tensor(temperatures + [1.0] * padding, dtype=torch.float32, device=device)[:, None],
            frozenset({0.0: "greedy", 1.0: "plain"}.get(temperature, "scaled") for temperature in temperatures),
        )


def draw(logits: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
    """A token and its log-prob for each row, by the first of the shares. May overwrite `logits`."""
    greedy = draws.temperatures == 0
    if "scaled" in draws.kinds:
        logits = logits.div_(draws.temperatures.masked_fill(greedy, 1))
    probabilities = logits.softmax(-1)
    if draws.kinds == {"greedy"}:
        tokens = logits.max(-1, keepdim=True).indices
    else:
        tokens = _invert(probabilities, draws.shares[0, :, None])
        if "greedy" in draws.kinds:
            tokens = torch.where(greedy, logits.max(-1, keepdim=True).indices, tokens)
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()


def _invert(probabilities: Tensor, shares: Tensor) -> Tensor:
    """First a block of the vocabulary, then a token in it: a running sum over all of it is slow, and rounds badly."""
    width = math.gcd(probabilities.shape[1], _BLOCK)
    blocks = probabilities.view(len(probabilities), -1, width)
    block, shares = _pick(blocks.sum(-1), shares)
    token, _ = _pick(blocks.gather(1, block[:, :, None].expand(-1, 1, width))[:, 0], shares)
    return block * width + token


def _pick(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The column in which each share of its row's total ends, and how far into it."""
    sums = weights.cumsum(-1, dtype=torch.float64)
    goals = shares * sums[:, -1:]
    columns = torch.searchsorted(sums, goals).clamp_(max=weights.shape[1] - 1)
    return columns, (1 - (sums.gather(1, columns) - goals) / weights.gather(1, columns)).clamp_(1e-12, 1)
