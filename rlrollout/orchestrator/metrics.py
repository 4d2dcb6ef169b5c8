"""Sums up episodes, for a step's line of metrics and for an evaluation."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import fmean

from rlrollout.types import Episode, Group, Json


def mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def entropy(episodes: list[Episode]) -> float | None:
    return mean(-logprob for episode in episodes for turn in episode.turns for logprob in turn.logprobs)


def commonest_errors(episodes: list[Episode]) -> dict[str, int]:
    return dict(Counter(str(episode.reason) for episode in episodes if episode.reward is None).most_common(3))


def named_means(episodes: list[Episode]) -> Json:
    """Each reward, and whatever reward functions logged."""
    values = defaultdict(list)
    for episode in episodes:
        for name, value in episode.metrics.items():
            values[name].append(value)
    return {name: fmean(values[name]) for name in sorted(values)}


def step_metrics(groups: list[Group], batch: list[Group], trained_version: int) -> Json:
    """`groups` are all that were settled during the step, the batch among them."""
    episodes = [episode for group in groups for episode in group.episodes]
    scored = [episode for group in groups for episode in group.scored]
    staleness = [trained_version - (episode.policy_version or 0) for group in batch for episode in group.scored]
    return {
        "reward_mean": mean(reward for group in groups for reward in group.rewards),
        "success_rate": mean(episode.success for episode in scored),
        "group_rewards": [mean(group.rewards) for group in groups],
        "groups_trained": len(batch),
        "useful_group_share": len(batch) / len(groups),
        "truncated_share": mean(episode.truncated for episode in scored),
        "turns_mean": mean(len(episode.turns) for episode in scored),
        "staleness_max": max(staleness),
        "staleness_mean": mean(staleness),
        "entropy": entropy(scored),
        "tokens_sampled": sum(episode.sampled_tokens for episode in episodes),
        "episodes": len(episodes),
        "episodes_failed": sum(episode.status == "failed" for episode in episodes),
        **named_means(scored),
    }
