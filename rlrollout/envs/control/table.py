"""One copy of an environment, and the episode that is being played in it."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlrollout.envs.control.games import Games
from rlrollout.envs.user_code import describe_in
from rlrollout.errors import EpisodeError
from rlrollout.types import ControlEpisode


class Outcome(NamedTuple):
    """Of one agent's action."""

    reward: float
    terminated: bool
    truncated: bool
    successor: NDArray[np.float32]  # what the agent saw next, before any reset


class Table:
    def __init__(self, games: Games) -> None:
        self._games = games
        self._game: Any = None
        self.episode: ControlEpisode | None = None  # None between episodes
        self.observations: dict[Any, NDArray[np.float32]] = {}  # of the agents that are to act
        self._returns: dict[Any, float] = {}

    def begin(self, episode: ControlEpisode, seed: int) -> None:
        """After an error, here or in `step`, the episode has failed and the environment is made afresh."""
        self.episode, self._returns = episode, {}
        try:
            self._game = self._game or self._games.make()
            seen, _ = self._game.reset(seed=seed)
            self.observations = {agent: self._flat(agent, seen[agent]) for agent in self._game.agents}
            if not self.observations:
                raise EpisodeError("No agent is in the game after a reset")
        except Exception as error:
            self._break("reset", error)

    def step(self, actions: dict[Any, Any]) -> dict[Any, Outcome]:
        games, episode, returns = self._games, self.episode, self._returns
        assert episode
        try:
            given = {agent: games.spaces[agent].action(action) for agent, action in actions.items()}
            seen, rewards, terminations, truncations, infos = self._game.step(given)
            episode.steps += 1
            out_of_time, outcomes, waiting = episode.steps >= games.max_steps, {}, {}
            for agent in actions:
                if not math.isfinite(reward := float(rewards[agent])):
                    raise EpisodeError(f"The reward was {reward}")
                returns[agent] = returns.get(agent, 0.0) + reward
                terminated = bool(terminations[agent])
                truncated = not terminated and bool(truncations[agent] or out_of_time)
                # An agent that has left need not be shown anything, and its successor has no value.
                gone = terminated and agent not in seen
                successor = self.observations[agent] if gone else self._flat(agent, seen[agent])
                outcomes[agent] = Outcome(reward, terminated, truncated, successor)
                if not (terminated or truncated):
                    waiting[agent] = successor
            for agent in self._game.agents:
                if agent not in actions and not out_of_time:  # it has just joined
                    waiting[agent] = self._flat(agent, seen[agent])
            self.observations = waiting
            if not waiting:
                self._score(episode, outcomes, infos)
        except Exception as error:
            self._break("step", error)
            return {}
        return outcomes

    def close(self) -> None:
        game, self._game, self.observations = self._game, None, {}
        with suppress(Exception):  # it may be broken, or never have been made
            game.close()

    def _flat(self, agent: Any, observation: Any) -> NDArray[np.float32]:
        flat = self._games.spaces[agent].flatten(observation)
        if not math.isfinite(flat.dot(flat)):  # the cheapest way to ask it of all its numbers
            raise EpisodeError("An observation was not finite")
        return flat

    def _score(self, episode: ControlEpisode, last: dict[Any, Outcome], infos: Any) -> None:
        episode.reward = sum(self._returns.values())
        episode.truncated = any(outcome.truncated for outcome in last.values())
        if len(self._games.spaces) > 1:
            episode.metrics = {f"reward/{agent}": total for agent, total in self._returns.items()}
        flags = [info["is_success"] for agent in last if "is_success" in (info := infos.get(agent) or {})]
        threshold = self._games.success_threshold
        episode.success = all(flags) if flags else threshold is not None and episode.reward >= threshold

    def _break(self, method: str, error: Exception) -> None:
        assert self.episode
        self.episode.fail(f"The environment's {method} failed. {describe_in(error, self._games.file)}")
        self.close()
