"""Policy objectives: pure functions from sampled tokens to one value per token, to be maximised.

pi is the policy being trained, mu the sampler's record, and pi_old the policy when the step began.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rlrollout.config.schema import AdvantageScale, LearnerConfig, LossName

_MAX_LOG_RATIO = 20.0  # an overflow would turn even a masked token into NaN


class Tokens(NamedTuple):
    """Whole episodes' sampled tokens, in one flat row."""

    logprobs: Tensor  # log pi; the only field with a gradient
    sampled: Tensor  # log mu
    old: Tensor  # log pi_old
    advantages: Tensor
    episodes: Tensor  # which episode, counted from 0


@dataclass(frozen=True)
class Limits:
    clip_low: float = 0.2
    clip_high: float = 0.2
    max_ratio: float = 5.0
    max_probability_shift: float = 0.3


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=_MAX_LOG_RATIO).exp()


def _capped_weight(logprobs: Tensor, tokens: Tokens, limits: Limits) -> Tensor:
    return _ratio(logprobs.detach() - tokens.sampled).clamp(max=limits.max_ratio)


def _clipped(ratio: Tensor, advantages: Tensor, limits: Limits) -> Tensor:
    return torch.minimum(ratio * advantages, ratio.clamp(1 - limits.clip_low, 1 + limits.clip_high) * advantages)


def cispo(tokens: Tokens, limits: Limits) -> Tensor:
    """sg(min(pi/mu, max_ratio)) A log pi"""
    return _capped_weight(tokens.logprobs, tokens, limits) * tokens.advantages * tokens.logprobs


def masked_cispo(tokens: Tokens, limits: Limits) -> Tensor:
    """CISPO, without the tokens whose probability has moved too far from the sampler's."""
    shift = (tokens.logprobs.detach().exp() - tokens.sampled.exp()).abs()
    return (shift <= limits.max_probability_shift) * cispo(tokens, limits)


def ppo(tokens: Tokens, limits: Limits) -> Tensor:
    """The clipped surrogate on pi/mu."""
    return _clipped(_ratio(tokens.logprobs - tokens.sampled), tokens.advantages, limits)


def decoupled_ppo(tokens: Tokens, limits: Limits) -> Tensor:
    """The clipped surrogate on pi/pi_old, times a capped pi_old/mu that is 1 on fresh samples."""
    surrogate = _clipped(_ratio(tokens.logprobs - tokens.old), tokens.advantages, limits)
    return _capped_weight(tokens.old, tokens, limits) * surrogate


def gspo(tokens: Tokens, limits: Limits) -> Tensor:
    """As `decoupled_ppo`, with each ratio replaced by its geometric mean over the episode."""
    lengths = tokens.episodes.bincount()

    def episode_mean(values: Tensor) -> Tensor:
        return (values.new_zeros(len(lengths)).index_add(0, tokens.episodes, values) / lengths)[tokens.episodes]

    means = (episode_mean(values) for values in (tokens.logprobs, tokens.sampled, tokens.old))
    return decoupled_ppo(Tokens(*means, tokens.advantages, tokens.episodes), limits)  # type: ignore[call-arg]


def importance_sampling(tokens: Tokens, limits: Limits) -> Tensor:
    """pi/mu A"""
    return _ratio(tokens.logprobs - tokens.sampled) * tokens.advantages


def m2po_mask(log_ratios: Tensor, advantages: Tensor, budget: float) -> Tensor:
    """Over a whole batch: which tokens keep their gradient.

    Of the tokens that have already moved the way their advantage pushes, those with the largest squared log-ratio go,
    until the mean square of the rest is within the budget.
    """
    moved = (log_ratios * advantages > 0).nonzero()[:, 0]
    squares, order = log_ratios[moved].double().square().sort(stable=True)
    running_means = squares.cumsum(0) / torch.arange(1, len(moved) + 1, device=squares.device)
    mask = torch.ones_like(log_ratios, dtype=torch.bool)
    mask[moved[order[running_means > budget]]] = False
    return mask


def kl_estimate(logprobs: Tensor, reference: Tensor) -> Tensor:
    """e^d - d - 1, where d = log pi_ref - log pi"""
    difference = reference - logprobs
    return _ratio(difference) - difference.clamp(max=_MAX_LOG_RATIO) - 1


def binned_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """KL(student || teacher) of each row of log-probs, with one more bin for all the other tokens."""

    def with_rest(logprobs: Tensor) -> Tensor:
        covered = logprobs.logsumexp(-1, keepdim=True).clamp(max=-1e-7)
        return torch.cat([logprobs, covered.expm1().neg().log()], -1)

    student, teacher = with_rest(student), with_rest(teacher)
    return (student.exp() * (student - teacher)).sum(-1)


@dataclass(frozen=True)
class Loss:
    objective: Callable[[Tokens, Limits], Tensor]
    average: Literal["token", "episode", "budget"] = "token"
    advantage_scale: AdvantageScale = "none"
    clip: tuple[float, float] = (0.2, 0.2)
    batch_mask: Callable[[Tensor, Tensor, float], Tensor] | None = None

    def limits(self, config: LearnerConfig) -> Limits:
        low, high = config.clip_low or self.clip[0], config.clip_high or self.clip[1]
        return Limits(low, high, config.max_ratio, config.max_probability_shift)

    def episode_weights(self, lengths: list[int], token_budget: int) -> list[float]:
        """What each of an episode's tokens counts for. It depends on the whole batch, never on a micro-batch."""
        if self.average == "episode":
            return [1 / (len(lengths) * length) for length in lengths]
        return [1 / (sum(lengths) if self.average == "token" else len(lengths) * token_budget)] * len(lengths)


LOSSES: dict[LossName, Loss] = {
    "default": Loss(masked_cispo),
    "ppo": Loss(ppo),
    "grpo": Loss(decoupled_ppo, "episode", "group"),
    "dr_grpo": Loss(decoupled_ppo, "budget"),
    "dapo": Loss(decoupled_ppo, "token", "group", clip=(0.2, 0.28)),
    "gspo": Loss(gspo, "episode", "group", clip=(3e-4, 4e-4)),
    "cispo": Loss(cispo),
    "m2po": Loss(importance_sampling, batch_mask=m2po_mask),
}
