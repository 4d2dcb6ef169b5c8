"""How much better each episode did than the rest of its group."""

from statistics import mean, stdev

from rlrollout.config.schema import AdvantageScale

_EPSILON = 1e-4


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
