"""Notices a run that cannot learn, and says which setting to change."""

import logging
from collections import Counter, deque
from collections.abc import Callable

from rlrollout.config.schema import Config
from rlrollout.errors import RunError
from rlrollout.types import Group

logger = logging.getLogger(__name__)

_MASTERED_SHARE = 0.9
_TRUNCATION_WINDOW = 32
_TRUNCATED_SHARE = 0.9
_MAX_FAILURE_WARNINGS = 5
_MAX_SKIPPED_UPDATES = 3
_GAP_WARNING = 0.15  # bfloat16 rounding alone gives about 0.02


class Mastered(Exception):
    """The policy solves every task that it is given, so nothing is left to learn."""


class Health:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._streak: list[Group] = []  # of groups that taught nothing
        self._failed_in_a_row = self._skipped_in_a_row = 0
        self._truncations: deque[str | None] = deque(maxlen=_TRUNCATION_WINDOW)
        self._failure_reasons: set[str] = set()
        self._warned: set[str] = set()

    @property
    def fruitless(self) -> bool:
        rollout = self._config.rollout
        return len(self._streak) >= rollout.max_fruitless_groups or self._failed_in_a_row >= rollout.max_failed_groups

    def observe_group(self, group: Group, useful: bool) -> None:
        if group.lost:
            return
        if useful:
            self._streak.clear()
        else:
            self._streak.append(group)
        self._failed_in_a_row = self._failed_in_a_row + 1 if len(group.scored) < 2 else 0
        self.observe_failures(group)
        self._truncations.extend(episode.limit for episode in group.scored)
        if sum(map(bool, self._truncations)) >= _TRUNCATED_SHARE * _TRUNCATION_WINDOW:
            self._warn_once("truncation", f"Nearly all episodes are cut short. {self._limit_advice()}")

    def observe_failures(self, group: Group) -> None:
        for episode in group.episodes:
            reason = episode.reason if episode.status == "failed" else episode.extra.get("failure")
            if reason and reason not in self._failure_reasons and len(self._failure_reasons) < _MAX_FAILURE_WARNINGS:
                self._failure_reasons.add(reason)
                logger.warning(f"An episode of {group.task.id} failed. {reason}")

    def observe_shortfall(self, shortfall: str | None) -> None:
        if shortfall:
            self._warn_once(
                "shortfall", f"{shortfall} The step trains on those. To wait longer, raise rollout.deadline."
            )

    def observe_update(self, applied: bool) -> None:
        self._skipped_in_a_row = 0 if applied else self._skipped_in_a_row + 1
        if self._skipped_in_a_row >= _MAX_SKIPPED_UPDATES:
            raise RunError(
                f"{_MAX_SKIPPED_UPDATES} gradients in a row were not finite. Lower learner.lr, or the rewards' scale."
            )
        if not applied:
            logger.warning("A gradient was not finite, so its batch was not trained on.")

    def observe_gap(self, gap: float | None) -> None:
        if gap is not None and gap > _GAP_WARNING:
            self._warn_once(
                "gap", f"Sampler and learner log-probs differ by {gap:.2f} a token. Set model.dtype=float32."
            )

    def raise_if_fruitless(self, promote: Callable[[], bool]) -> None:
        """`promote` moves on to harder tasks, if there are any."""
        if not self.fruitless:
            return
        episodes = [episode for group in self._streak for episode in group.episodes]
        if self._failed_in_a_row >= self._config.rollout.max_failed_groups:
            recent = (episode for group in self._streak[-self._failed_in_a_row :] for episode in group.episodes)
            first = next(episode.reason for episode in recent if episode.status == "failed")
            raise RunError(
                f"{self._failed_in_a_row} groups in a row failed (rollout.max_failed_groups). The first error: {first}"
            )
        successes = sum(episode.success for episode in episodes) / len(episodes)
        if successes >= _MASTERED_SHARE:
            if not promote():
                raise Mastered
            self._streak.clear()
            return
        rewards = sorted({episode.reward for episode in episodes if episode.reward is not None})
        values = (
            f"always {rewards[0]:g}"
            if len(rewards) == 1
            else f"{rewards[0]:g} to {rewards[-1]:g}"
            if rewards
            else "none"
        )
        advice = (
            "Give partial credit in env.reward, add easier tasks, or raise rollout.group_size or rollout.temperature."
        )
        if sum(episode.truncated for episode in episodes) > len(episodes) / 2:
            advice += f" Most episodes were cut short. {self._limit_advice()}"
        raise RunError(
            f"Nothing to learn from: in {len(self._streak)} groups in a row (rollout.max_fruitless_groups), "
            f"all members had equal rewards ({values}; {successes:.0%} successes). {advice}"
        )

    def _limit_advice(self) -> str:
        ((limit, _),) = Counter(filter(None, self._truncations)).most_common(1) or [("", 0)]
        if not limit.startswith("rollout."):
            return "The environment ends them."
        value = getattr(self._config.rollout, limit.removeprefix("rollout."))
        return f"Raise {limit} from {value} if they need more room." if value else "They fill the model's context."

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning(message)
