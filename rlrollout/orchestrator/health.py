"""Notices a run that cannot learn, and says which setting to change."""

import logging
from collections import Counter, deque
from collections.abc import Callable
from statistics import fmean

from rlrollout.config.schema import Config
from rlrollout.errors import RunError
from rlrollout.orchestrator.metrics import entropy
from rlrollout.types import Episode, Group, Json

logger = logging.getLogger(__name__)

MASTERED_SHARE = 0.9
_TRUNCATION_WINDOW = 32
_TRUNCATED_SHARE = 0.9
_MAX_FAILURE_WARNINGS = 5
_MAX_SKIPPED_UPDATES = 3
_TREND_STEPS = 5
_GAP_WARNING, _GAP_LIMIT = 0.15, 1.0  # bfloat16 rounding alone gives about 0.02
_LEAST_GROWN_GAP = 0.05
_COLLAPSED_ENTROPY = 0.02
_ENTROPY_ADVICE = "Lower learner.lr, raise rollout.temperature, or set learner.kl_coef=0.02."


class Mastered(Exception):
    """The policy solves every task that it is given, so nothing is left to learn."""


def limit_advice(config: Config, limits: list[str | None]) -> str:
    ((limit, _),) = Counter(filter(None, limits)).most_common(1) or [("", 0)]
    if not limit.startswith("rollout."):
        return "The environment ends them."
    value = getattr(config.rollout, limit.removeprefix("rollout."))
    return f"Raise {limit} from {value} if they need more room." if value else "They fill the model's context."


def explain_equal_rewards(config: Config, episodes: list[Episode]) -> str:
    rewards = sorted({episode.reward for episode in episodes if episode.reward is not None})
    values = f"{rewards[0]:g} to {rewards[-1]:g}" if rewards[1:] else f"always {rewards[0]:g}" if rewards else "none"
    successes = fmean(episode.success for episode in episodes)
    advice = "Give partial credit in env.reward, add easier tasks, or raise rollout.group_size or rollout.temperature."
    if (spread := entropy(episodes)) is not None and spread < _COLLAPSED_ENTROPY:
        advice = f"Entropy has collapsed to {spread:.2g}, so the members give one reply. {_ENTROPY_ADVICE}"
    if sum(episode.truncated for episode in episodes) > len(episodes) / 2:
        advice += f" Most episodes were cut short. {limit_advice(config, [episode.limit for episode in episodes])}"
    return f"all members had equal rewards ({values}; {successes:.0%} successes). {advice}"


class Health:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.streak: list[Group] = []  # of groups that taught nothing
        self._failed_in_a_row = self._skipped_in_a_row = 0
        self._truncations: deque[str | None] = deque(maxlen=_TRUNCATION_WINDOW)
        self._failure_reasons: set[str] = set()
        self._warned: set[str] = set()
        self._opening: Counter[float | None] | None = Counter()  # rewards, for as long as all have been the same
        self._may_be_constant = any(":" in reward.name for reward in config.env.reward)  # a built-in is only sparse
        self._first_gaps: list[float] = []
        self._gaps: deque[float] = deque(maxlen=_TREND_STEPS)
        self._steps: deque[Json] = deque(maxlen=_TREND_STEPS)

    @property
    def fruitless(self) -> bool:
        rollout = self._config.rollout
        return (
            len(self.streak) >= rollout.max_fruitless_groups
            or self._failed_in_a_row >= rollout.max_failed_groups
            or self._stuck_from_the_start
        )

    @property
    def _stuck_from_the_start(self) -> bool:
        """One and the same outcome everywhere takes less evidence than groups that are each equal within."""
        rollout = self._config.rollout
        if self._opening is None or not (None in self._opening or self._may_be_constant):
            return False
        enough = self._opening.total() >= 2 * rollout.max_fruitless_groups
        return enough and len(self.streak) >= rollout.max_fruitless_groups / 8

    def take_up(self, streak: list[Group]) -> None:
        """In a run that has taken steps before."""
        self.streak, self._opening = streak, None

    def observe_group(self, group: Group, useful: bool) -> None:
        if group.lost:
            return
        if useful:
            self.streak.clear()
            self._opening = None
        else:
            self.streak.append(group)
        self._failed_in_a_row = self._failed_in_a_row + 1 if len(group.scored) < 2 else 0
        self.observe_outcomes(group)
        self._truncations.extend(episode.limit for episode in group.scored)
        if sum(map(bool, self._truncations)) >= _TRUNCATED_SHARE * _TRUNCATION_WINDOW:
            advice = limit_advice(self._config, list(self._truncations))
            self._warn_once("truncation", f"Nearly all episodes are cut short. {advice}")

    def observe_outcomes(self, group: Group) -> None:
        """Of any group, an eval's included."""
        for episode in group.episodes:
            reason = episode.reason if episode.status == "failed" else episode.extra.get("failure")
            if reason and reason not in self._failure_reasons and len(self._failure_reasons) < _MAX_FAILURE_WARNINGS:
                self._failure_reasons.add(reason)
                logger.warning(f"An episode of {group.task.id} failed. {reason}")
            if self._opening is not None:
                self._opening[episode.reward] += 1
                if len(self._opening) > 1 or episode.success:
                    self._opening = None

    def observe_shortfall(self, shortfall: str | None) -> None:
        if shortfall:
            advice = "The step trains on those. To wait longer, raise rollout.deadline."
            self._warn_once("shortfall", f"{shortfall} {advice}")

    def observe_update(self, applied: bool) -> None:
        self._skipped_in_a_row = 0 if applied else self._skipped_in_a_row + 1
        if self._skipped_in_a_row >= _MAX_SKIPPED_UPDATES:
            raise RunError(
                f"{_MAX_SKIPPED_UPDATES} gradients in a row were not finite. Lower learner.lr, or the rewards' scale."
            )
        if not applied:
            logger.warning("A gradient was not finite, so its batch was not trained on.")

    def observe_step(self, metrics: Json) -> None:
        self._steps.append(metrics)
        if len(self._steps) == _TREND_STEPS and self._config.env.kind != "gymnasium":
            spread, success = (fmean(step[key] or 0 for step in self._steps) for key in ("entropy", "success_rate"))
            if spread < _COLLAPSED_ENTROPY and success < 0.5:
                words = f"Entropy has collapsed to {spread:.2g} at {success:.0%} successes, so little new is tried."
                self._warn_once("entropy", f"{words} {_ENTROPY_ADVICE}")
        if (gap := metrics["logprob_gap"]) is not None:
            self._observe_gap(gap)

    def raise_if_fruitless(self, promote: Callable[[], bool]) -> None:
        """`promote` moves on to harder tasks, if there are any."""
        if not self.fruitless:
            return
        episodes, failed = [episode for group in self.streak for episode in group.episodes], self._failed_in_a_row
        if failed >= min(len(self.streak), self._config.rollout.max_failed_groups):
            recent = (episode for group in self.streak[-failed:] for episode in group.episodes)
            first = next(episode.reason for episode in recent if episode.status == "failed")
            key = "rollout.max_failed_groups" if failed >= self._config.rollout.max_failed_groups else "all so far"
            raise RunError(f"{failed} groups in a row failed ({key}). The first error: {first}")
        if fmean(episode.success for episode in episodes) >= MASTERED_SHARE:
            if not promote():
                raise Mastered
            self.streak.clear()
            return
        raise RunError(
            f"Nothing to learn from: in {len(self.streak)} groups in a row (to wait longer, raise "
            f"rollout.max_fruitless_groups), {explain_equal_rewards(self._config, episodes)}"
        )

    def _observe_gap(self, gap: float) -> None:
        self._gaps.append(gap)
        words, advice = (
            f"Sampler and learner log-probs differ by {gap:.2f} a token",
            "Set model.dtype=float32, or lower learner.lr.",
        )
        if len(self._gaps) == _TREND_STEPS and min(self._gaps) > _GAP_LIMIT:
            raise RunError(f"{words}, so the gradient is no longer the policy's. {advice}")
        if gap > _GAP_WARNING:
            self._warn_once("gap", f"{words}. {advice}")
        if len(self._first_gaps) < _TREND_STEPS:
            self._first_gaps.append(gap)
        elif min(self._gaps) > max(_LEAST_GROWN_GAP, 3 * fmean(self._first_gaps)):
            self._warn_once("growth", f"{words}, up from {fmean(self._first_gaps):.2g}. {advice}")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning(message)
