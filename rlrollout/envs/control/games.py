"""Makes the environment that a config names. One agent or several, it has PettingZoo's parallel interface."""

from typing import Any

import gymnasium

from rlrollout.config.environments import GymnasiumConfig
from rlrollout.envs.control.spaces import AgentSpaces
from rlrollout.envs.user_code import describe_in, forget_imports, import_target
from rlrollout.errors import InputError, suggest
from rlrollout.types import SHARED_POLICY, PolicyShape

_AGENT = "agent"
_STEPS_WITHOUT_A_LIMIT = 10_000


class _Alone:
    """A Gymnasium environment, as a parallel one with one agent."""

    possible_agents = agents = (_AGENT,)

    def __init__(self, environment: Any) -> None:
        self._environment, self.close, self.spec = environment, environment.close, environment.spec

    def observation_space(self, agent: str) -> Any:
        return self._environment.observation_space

    def action_space(self, agent: str) -> Any:
        return self._environment.action_space

    def reset(self, seed: int) -> Any:
        observation, info = self._environment.reset(seed=seed)
        return {_AGENT: observation}, {_AGENT: info}

    def step(self, actions: dict[str, Any]) -> Any:
        observation, reward, terminated, truncated, info = self._environment.step(actions[_AGENT])
        return {_AGENT: observation}, {_AGENT: reward}, {_AGENT: terminated}, {_AGENT: truncated}, {_AGENT: info}


class Games:
    """What all copies of the environment have in common."""

    def __init__(self, config: GymnasiumConfig, policies: str | dict[str, str]) -> None:
        self._config, self.file = config, (config.target or "").rpartition(":")[0]
        self.name = config.name or (config.target or "").rpartition(":")[2]
        forget_imports()
        self._maker = import_target("env.target", config.target) if config.target else None
        try:
            game = self.make()
            self.spaces = {
                agent: AgentSpaces(game.observation_space(agent), game.action_space(agent))
                for agent in game.possible_agents
            }
            game.close()
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"env: cannot make {self.name}. {describe_in(error, self.file)}") from None
        spec = getattr(game, "spec", None)
        self.max_steps = config.max_steps or getattr(spec, "max_episode_steps", None) or _STEPS_WITHOUT_A_LIMIT
        given = config.success_threshold
        self.success_threshold: float | None = getattr(spec, "reward_threshold", None) if given is None else given
        self.policy_of = _assign_policies(list(self.spaces), policies)
        self.shapes: dict[str, PolicyShape] = {}
        for agent, policy in self.policy_of.items():
            if self.shapes.setdefault(policy, self.spaces[agent].shape) != self.spaces[agent].shape:
                raise InputError(
                    f"control.policies: {agent} has other spaces than the agents that it shares a policy with. "
                    "Set control.policies=separate, or give each agent's policy by name."
                )

    def make(self) -> Any:
        made = self._maker(**self._config.args) if self._maker else self._registered()
        if isinstance(made, gymnasium.Env):
            return _Alone(made)
        if hasattr(made, "agent_iter") or not hasattr(made, "possible_agents"):
            raise InputError(
                f"env.target must make a gymnasium.Env or a pettingzoo.ParallelEnv, not {type(made).__name__}."
            )
        return made

    def _registered(self) -> Any:
        name, args = self.name, self._config.args
        if ":" in name or name in gymnasium.registry:
            return gymnasium.make(name, self._config.max_steps, disable_env_checker=True, **args)
        import pettingzoo

        if (known := name.replace("_v", "-v")) in pettingzoo.parallel_registry:
            return pettingzoo.make("parallel", known, **args)
        names = [*gymnasium.registry, *pettingzoo.parallel_registry]
        raise InputError(f"env.name: there is no environment '{name}'. {suggest(name, names)}")


def _assign_policies(agents: list[Any], policies: str | dict[str, str]) -> dict[Any, str]:
    if isinstance(policies, str):
        return {agent: str(agent) if policies == "separate" else SHARED_POLICY for agent in agents}
    names = list(map(str, agents))
    for unknown in policies.keys() - set(names):
        raise InputError(f"control.policies: there is no agent '{unknown}'. {suggest(unknown, names)}")
    for missing in set(names) - policies.keys():
        raise InputError(f"control.policies: the agent '{missing}' has no policy.")
    return {agent: policies[str(agent)] for agent in agents}
