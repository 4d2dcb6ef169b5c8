"""Scores a group's replies with a weighted list of rewards."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from rlrollout.config.environments import EnvConfig, RewardConfig
from rlrollout.envs.rewards import functions
from rlrollout.envs.rewards.builtin import TOKEN_MATCH, BuiltinReward
from rlrollout.envs.workers.pool import WorkerPool
from rlrollout.errors import InputError, RlrolloutError, RunError, suggest
from rlrollout.types import Episode, Json, Task

if TYPE_CHECKING:
    from rlrollout.model.chat import Chat

Outcome = float | RunError | None

REWARD_FAULT = "The reward "  # begins such a failure's reason, by which saved episodes are told apart
_NO_REWARD = "The environment ended the episode without any reward, and env.reward is empty"


class Scorer:
    def __init__(self, config: EnvConfig, trainer_state: SimpleNamespace) -> None:
        self._config, self._trainer_state = config, trainer_state
        self._rewards = _by_label(config.reward)
        self._success_label = config.success_reward or next(iter(self._rewards), "")
        if self._success_label and self._success_label not in self._rewards:
            hint = suggest(self._success_label, self._rewards)
            raise InputError(f"env.success_reward: '{self._success_label}' is not among env.reward. {hint}")
        self._builtins = {label: BuiltinReward(each) for label, each in self._rewards.items() if ":" not in each.name}
        self._in_process: dict[str, Callable[..., list[float | None]]] = dict(self._builtins)
        self._own = [reward for reward in config.reward if ":" in reward.name]
        self._pool = WorkerPool(config.reward_workers, partial(functions.import_all, [each.name for each in self._own]))
        self._columns: set[str] = set()

    async def check(self, tasks: list[Task]) -> None:
        """Raises `InputError` unless the tasks can be scored. Their columns reach the functions from then on."""
        columns = self._columns.union(*(task.columns for task in tasks))
        for name in columns & functions.KEYWORDS:
            raise InputError(f"A task column is called '{name}', as is an argument of reward functions. Rename it.")
        for label, builtin in self._builtins.items():
            for index, task in enumerate(tasks):
                # A further reward may pass over tasks without an answer, but not over all of them.
                required = label == self._success_label or (index == 0 and "answer" not in columns)
                builtin.check_task(task, answer_required=required)
        for reward in self._own:
            try:
                await self._pool.call(
                    self._config.reward_timeout, functions.check_signature, reward.name, columns, set(reward.args)
                )
            except RunError as error:
                raise InputError(f"env.reward: cannot load {reward.label}: {error}.") from None
        self._columns = columns

    def use_tokens_of(self, chat: "Chat") -> None:
        for label, builtin in self._builtins.items():
            if builtin.name == TOKEN_MATCH:
                from rlrollout.envs.rewards.token_match import TokenMatch

                self._in_process[label] = TokenMatch(chat.tokenizer, chat.stop_ids)

    async def score(self, task: Task, episodes: list[Episode], attributes: list[Json | None]) -> None:
        """An episode comes with the reward that its slot gave, if any. Its success is left as the functions see it."""
        by_label = {label: await self._outcomes(label, task, episodes, attributes) for label in self._rewards}
        for index, episode in enumerate(episodes):
            self._combine(episode, {label: outcomes[index] for label, outcomes in by_label.items()})

    async def close(self) -> None:
        await self._pool.close()

    def _combine(self, episode: Episode, outcomes: dict[str, Outcome]) -> None:
        values = {}
        for label, outcome in outcomes.items():
            if isinstance(outcome, RunError):
                return episode.fail(f"{REWARD_FAULT}{label} failed: {outcome}")
            if outcome is not None:
                if not math.isfinite(outcome * self._rewards[label].weight):
                    return episode.fail(f"{REWARD_FAULT}{label} gave {outcome}")
                values[label] = outcome
        own = episode.reward
        if not values and own is None:
            return episode.fail(f"{REWARD_FAULT}{', '.join(outcomes)} gave None" if outcomes else _NO_REWARD)
        if own is not None and outcomes:
            episode.metrics["rewards/env"] = own
        episode.metrics |= {f"rewards/{label}": value for label, value in values.items()}
        episode.reward = math.fsum(
            [own or 0, *(self._rewards[label].weight * value for label, value in values.items())]
        )
        episode.success = values.get(self._success_label, -math.inf) >= self._config.success_threshold
        return None

    async def _outcomes(
        self, label: str, task: Task, episodes: list[Episode], attributes: list[Json | None]
    ) -> list[Outcome]:
        keywords, seconds = self._keywords(task, episodes), self._config.reward_timeout
        if any(each is not None for each in attributes):
            keywords["environments"] = [SimpleNamespace(**each or {}) for each in attributes]
        if label in self._in_process:
            return list(await asyncio.to_thread(self._in_process[label], **keywords))
        reward = self._rewards[label]
        try:
            scores = await self._pool.call(seconds, functions.call, reward.name, keywords | reward.args)
        except (RlrolloutError, TimeoutError) as error:
            if len(episodes) == 1:
                return [RunError(str(error) or f"it took more than env.reward_timeout, {seconds:g} s")]
            # One odd reply must not cost the others their scores.
            pairs = zip(episodes, attributes, strict=True)
            alone = await asyncio.gather(*(self._outcomes(label, task, [episode], [own]) for episode, own in pairs))
            return [outcomes[0] for outcomes in alone]
        for index, episode in enumerate(episodes):
            episode.metrics |= {f"logged/{name}": value for name, value in scores.metrics.items()}
            episode.extra |= {name: values[index] for name, values in scores.extra.items() if index < len(values)}
        return list(scores.values)

    def _keywords(self, task: Task, episodes: list[Episode]) -> dict[str, Any]:
        is_text = isinstance(task.prompt, str)
        ids = [[token for turn in episode.turns for token in turn.completion_ids] for episode in episodes]
        return {
            **{name: [task.columns.get(name)] * len(episodes) for name in (*self._columns, *task.columns)},
            "prompts": [task.prompt] * len(episodes),
            "completions": [episode.text if is_text else _exchange(episode) for episode in episodes],
            "completion_ids": ids if any(ids) else None,  # a server gets only text
            "trainer_state": self._trainer_state,
            "environments": None,
        }


def _exchange(episode: Episode) -> list[Json]:
    """The messages from the first reply to the last."""
    pairs = ((("user", turn.prompt), ("assistant", turn.text)) for turn in episode.turns)
    return [{"role": role, "content": text} for pair in pairs for role, text in pair][1:]


def _by_label(rewards: list[RewardConfig]) -> dict[str, RewardConfig]:
    seen: Counter[str] = Counter()
    labelled = {}
    for reward in rewards:
        seen[reward.label] += 1
        labelled[reward.label if seen[reward.label] == 1 else f"{reward.label}_{seen[reward.label]}"] = reward
    return labelled
