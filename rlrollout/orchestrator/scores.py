"""An evaluation's figures, and their uncertainty. The task is the unit: its samples are not independent."""

import math
from collections import defaultdict
from collections.abc import Callable
from statistics import NormalDist, fmean

from rlrollout.curriculum.tiers import sort_tiers
from rlrollout.orchestrator.metrics import commonest_errors, mean, named_means
from rlrollout.types import Group, Json

_Z = NormalDist().inv_cdf(0.975)


def wilson_interval(rate: float, count: int) -> list[float]:
    weight = _Z**2 / count
    centre, margin = rate + weight / 2, _Z * math.sqrt(rate * (1 - rate) / count + weight / (4 * count))
    return [
        max(0.0, min(rate, (centre - margin) / (1 + weight))),
        min(1.0, max(rate, (centre + margin) / (1 + weight))),
    ]


def pass_at_k(samples: int, successes: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a success."""
    return 1 - math.comb(samples - successes, k) / math.comb(samples, k)


def _successes(group: Group) -> int:
    return sum(episode.success for episode in group.episodes)


def summarise(groups: list[Group]) -> Json:
    apart = [group for group in groups if group.task.apart]
    return _summarise([group for group in groups if not group.task.apart]) | (
        {"unseen": _summarise(apart)} if apart else {}
    )


def _summarise(groups: list[Group]) -> Json:
    episodes = [episode for group in groups for episode in group.episodes]
    scored = [episode for group in groups for episode in group.scored]
    rewards = [reward for group in groups for reward in group.rewards]
    samples, rate = min(len(group.episodes) for group in groups), fmean(episode.success for episode in episodes)
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    return {
        "success_rate": rate,
        "success_ci": wilson_interval(rate, len(groups)),
        "success_rate_scored": mean(episode.success for episode in scored),
        "reward_mean": mean(rewards),
        "reward_mean_all": sum(rewards) / len(episodes),
        "pass_at_k": {str(k): fmean(pass_at_k(len(each.episodes), _successes(each), k) for each in groups) for k in ks},
        "truncated_share": mean(episode.truncated for episode in scored),
        "tasks": len(groups),
        "episodes": len(episodes),
        "scored": len(scored),
        "failed": len(episodes) - len(scored),
        "errors": commonest_errors(episodes),
        **named_means(scored),
        **_breakdown("by_tier", groups, lambda group: group.task.tier),
        **_breakdown("by_skill", groups, lambda group: group.task.skill),
    }


def _breakdown(name: str, groups: list[Group], label: Callable[[Group], str | None]) -> Json:
    rates = defaultdict(list)
    for group in groups:
        rates[label(group)].append(_successes(group) / len(group.episodes))
    parts = {
        key: {"success_rate": fmean(own), "success_ci": wilson_interval(fmean(own), len(own)), "tasks": len(own)}
        for key, own in rates.items()
        if key is not None
    }
    return {name: {key: parts[key] for key in sort_tiers(list(parts))}} if parts else {}


def compare(groups: list[Group], baseline: list[Group]) -> Json:
    """Task by task: the difference in success with its 95% interval, and an exact sign test."""
    differences = [
        (_successes(a) - _successes(b)) / len(a.episodes)
        for a, b in zip(groups, baseline, strict=True)
        if not a.task.apart
    ]
    wins, losses = sum(each > 0 for each in differences), sum(each < 0 for each in differences)
    # Agresti and Min's two extra pairs keep the interval open when every task goes the same way.
    count = len(differences) + 2
    centre = sum(differences) / count
    margin = _Z * math.sqrt(((sum(each**2 for each in differences) + 1) / count - centre**2) / count)
    tail = sum(math.comb(wins + losses, fewer) for fewer in range(min(wins, losses) + 1)) / 2 ** (wins + losses)
    return {
        "difference": fmean(differences),
        "difference_ci": [max(-1.0, centre - margin), min(1.0, centre + margin)],
        "wins": wins,
        "losses": losses,
        "ties": len(differences) - wins - losses,
        "p_value": min(1.0, 2 * tail),
    }
