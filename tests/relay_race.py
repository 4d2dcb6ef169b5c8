from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv


class Env(ParallelEnv):
    """The first agent leaves after two steps, and the second after four."""

    possible_agents = ("first", "second")

    def __init__(self, **_):
        pass

    def observation_space(self, agent):
        return Discrete(5)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.steps += 1
        left = {agent: self.steps == {"first": 2, "second": 4}[agent] for agent in actions}
        self.agents = [agent for agent in actions if not left[agent]]
        return (
            dict.fromkeys(self.agents, self.steps),
            dict.fromkeys(actions, 1),
            left,
            dict.fromkeys(actions, False),
            {},
        )
