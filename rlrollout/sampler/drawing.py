"""Draws tokens by inverting each row's distribution at the sequence's own random number, so no row affects another."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from rlrollout.model import kernels
from rlrollout.model.logprobs import LogitTransform
from rlrollout.sampler.scheduler import Sequence
from rlrollout.types import MOST_ALTERNATIVES, Request

_BLOCK = 128
_HALVINGS, _WIDEST_NUCLEUS = 18, 24.0  # a nucleus's edge is sought this many nats below the likeliest token


class Draws(NamedTuple):
    """The chance in the next `steps` tokens of some sequences."""

    shares: Tensor  # [steps, rows], above 0 and at most 1
    settings: Tensor  # [rows, 3]: the temperature, the policy's temperature, and top-p
    kinds: frozenset[str]  # which passes over the logits are needed

    @classmethod
    def of(cls, sequences: list[Sequence], device: torch.device, steps: int = 1, padding: int = 0) -> Self:
        shares = [(1 - sequence.random.random(steps)).tolist() for sequence in sequences] + [[1.0] * steps] * padding
        requests = [sequence.request for sequence in sequences]
        settings = [*map(_settings, requests), *[(1.0, 1.0, 1.0)] * padding]
        return cls(
            torch.tensor(shares, dtype=torch.float64, device=device).T,
            torch.tensor(settings, dtype=torch.float32, device=device),
            frozenset(kind for request in requests for kind in _kinds(request)),
        )

    @property
    def figures_per_token(self) -> int:
        return 1 + ("policy" in self.kinds) + 2 * MOST_ALTERNATIVES * ("alternatives" in self.kinds)


def _settings(request: Request) -> tuple[float, float, float]:
    serving = request.serving
    return request.temperature, serving.policy_temperature if serving else 1.0, serving.top_p if serving else 1.0


def _kinds(request: Request) -> Iterator[str]:
    yield {0.0: "greedy", 1.0: "plain"}.get(request.temperature, "scaled")
    if serving := request.serving:
        if serving.top_p < 1:
            yield "nucleus"
        if serving.top_p < 1 or serving.alternatives or serving.policy_temperature != request.temperature:
            yield "policy"
        if serving.alternatives:
            yield "alternatives"


def draw(raw: Tensor, softcap: float | None, draws: Draws) -> tuple[Tensor, Tensor]:
    """A token for each row, by the first of the shares, and its figures. May overwrite `raw`.

    The figures are its log-prob and then, if some row asks, the policy's, and the likeliest tokens' log-probs and ids.
    """
    temperatures, policy_temperatures, top_p = draws.settings.split(1, dim=1)
    if draws.kinds <= {"plain", "scaled"} and kernels.available(raw.device):
        return _draw_by_block(raw, softcap, temperatures, draws.shares[0, :, None])
    logits = LogitTransform(softcap)(raw)
    policy = (logits / policy_temperatures).log_softmax(-1) if "policy" in draws.kinds else None
    greedy = temperatures == 0
    if "scaled" in draws.kinds:
        logits = logits.div_(temperatures.masked_fill(greedy, 1))
    probabilities = logits.softmax(-1)
    if "nucleus" in draws.kinds:
        probabilities = _nucleus(probabilities, top_p)
    if not draws.kinds & {"plain", "scaled"}:
        tokens = logits.max(-1, keepdim=True).indices
    else:
        tokens = _invert(probabilities, draws.shares[0, :, None])
        if "greedy" in draws.kinds:
            tokens = torch.where(greedy, logits.max(-1, keepdim=True).indices, tokens)
    figures = probabilities.gather(1, tokens).log()
    if policy is not None:
        likeliest = policy.topk(MOST_ALTERNATIVES) if "alternatives" in draws.kinds else ()
        figures = torch.cat([figures, policy.gather(1, tokens), *likeliest], 1)
    return tokens[:, 0], figures


def _draw_by_block(raw: Tensor, softcap: float | None, temperatures: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """As `_invert`, with probabilities only for the blocks, and for the tokens of the chosen one."""
    from rlrollout.model.kernels.logits import block_logsumexps

    of_blocks, last = block_logsumexps(raw, softcap, temperatures, _BLOCK).softmax(-1), raw.shape[1] - 1
    block, shares = _pick(of_blocks, shares)
    tokens = torch.arange(_BLOCK, device=raw.device).add(block, alpha=_BLOCK)
    logits = LogitTransform(softcap)(raw.gather(1, real := tokens.clamp(max=last))).div_(temperatures)
    of_tokens = logits.masked_fill_(tokens > last, -torch.inf).softmax(-1)
    place, _ = _pick(of_tokens, shares)
    return real.gather(1, place)[:, 0], (of_blocks.gather(1, block) * of_tokens.gather(1, place)).log_()


def _nucleus(probabilities: Tensor, top_p: Tensor) -> Tensor:
    """The likeliest tokens that together reach `top_p`, by bisection, which is quicker than a sort."""
    edge = probabilities.amax(-1, keepdim=True) * math.exp(-_WIDEST_NUCLEUS)
    for halving in range(1, _HALVINGS + 1):
        higher = edge * math.exp(_WIDEST_NUCLEUS / 2**halving)
        reached = (probabilities * (probabilities >= higher)).sum(-1, keepdim=True) >= top_p.clamp(min=1e-9)
        edge = torch.where(reached, higher, edge)
    kept = probabilities * (probabilities >= edge * (top_p < 1))
    return kept.div_(kept.sum(-1, keepdim=True))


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
