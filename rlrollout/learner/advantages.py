"""How much better each episode did than the rest of its group."""

import math
from itertools import accumulate, zip_longest
from statistics import mean, stdev

from rlrollout.config.environments import ProxyConfig
from rlrollout.config.schema import AdvantageScale, Config
from rlrollout.types import Episode, Group

_EPSILON = 1e-4


def token_advantages(groups: list[Group], config: Config, scale: AdvantageScale) -> list[list[float]]:
    """For each scored episode, a value for each sampled token. A proxy's turn has no group, so its score is used."""
    rewards, gains = [group.rewards for group in groups], []
    by_group = rewards if isinstance(config.env, ProxyConfig) else advantages(rewards, scale)
    for group, whole in zip(groups, by_group, strict=True):
        by_turn = [[gain] * len(episode.turns) for episode, gain in zip(group.scored, whole, strict=True)]
        if config.learner.credit == "turn" and len(whole) > 1:
            by_turn = turn_advantages(group.scored, whole)
        for episode, row in zip(group.scored, by_turn, strict=True):
            weight = 0.0 if config.learner.mask_truncated and episode.truncated else config.reward_weight
            gains.append([weight * gain for turn, gain in zip(episode.turns, row, strict=True) for _ in turn.logprobs])
    return gains


def draw_corrections(episode: Episode, cap: float) -> list[float]:
    """For each sampled token, the importance weight that undoes a client's temperature and top-p."""
    if not any(turn.drawn_logprobs for turn in episode.turns):
        return [1.0] * episode.sampled_tokens
    pairs = (zip(turn.logprobs, turn.drawn_logprobs or turn.logprobs, strict=True) for turn in episode.turns)
    return [min(cap, math.exp(own - drawn)) for turn in pairs for own, drawn in turn]


def turn_advantages(episodes: list[Episode], whole: list[float]) -> list[list[float]]:
    """For each turn: the reward from there on, less the group's mean, on the scale of the episodes' own advantages.

    A member that has ended counts as 0 in the mean. Leaving it out would bias the choice of when to stop.
    """
    to_go = [
        [
            (episode.reward or 0.0) - earned
            for earned in accumulate((t.reward or 0.0 for t in episode.turns[:-1]), initial=0.0)
        ]
        for episode in episodes
    ]
    centres = [mean(column) for column in zip_longest(*to_go, fillvalue=0.0)]
    widest = max(range(len(episodes)), key=lambda index: abs(whole[index]))
    scale = whole[widest] / (to_go[widest][0] - centres[0]) if whole[widest] else 1.0
    return [[(value - centre) * scale for value, centre in zip(row, centres, strict=False)] for row in to_go]


def advantages(groups: list[list[float]], scale: AdvantageScale) -> list[list[float]]:
    """`statistics` sums exactly, so equal rewards give exactly zero and leave no residue to divide by."""
    batch = [reward for rewards in groups for reward in rewards]
    batch_spread = stdev(batch) + _EPSILON if scale == "batch" else 1.0
    result = []
    for rewards in groups:
        centre = mean(rewards)
        spread = stdev(rewards) + _EPSILON if scale == "group" else batch_spread
        result.append([(reward - centre) / spread for reward in rewards])
    return result
