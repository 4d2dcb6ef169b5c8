"""How much better each episode did than the rest of its group."""

from itertools import accumulate, zip_longest
from statistics import mean, stdev

from rlrollout.config.schema import AdvantageScale
from rlrollout.types import Episode

_EPSILON = 1e-4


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
