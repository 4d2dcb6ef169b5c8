"""A PettingZoo game. A walker has to reach one of a grid's four corners, and only its guide knows which."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import ParallelEnv

CORNERS = np.array([(2, 2), (2, -2), (-2, 2), (-2, -2)])
MOVES = np.array([(1, 0), (-1, 0), (0, 1), (0, -1)])
WORDS, STEPS = 8, 6


class Signals(ParallelEnv):
    def __init__(self):
        self.possible_agents = ["guide", "walker"]
        walker = Dict(place=Box(-1, 1, (2,)), heard=Discrete(WORDS + 1))
        self.observation_spaces = {"guide": Discrete(len(CORNERS)), "walker": walker}
        self.action_spaces = {"guide": Discrete(WORDS), "walker": Discrete(len(MOVES))}

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        self.goal, self.place = int(np.random.default_rng(seed).integers(len(CORNERS))), np.zeros(2)
        return self.observe(heard=WORDS), self.for_all({})

    def step(self, actions):
        before = self.distance()
        if self.steps:  # the walker first waits to hear something
            self.place = np.clip(self.place + MOVES[actions["walker"]], -2, 2)
        self.steps += 1
        arrived = self.distance() == 0
        late = self.steps == STEPS and not arrived
        rewards = self.for_all((before - self.distance()) / 4)
        if arrived or late:
            self.agents = []
        ends = self.for_all(arrived), self.for_all(late)
        return self.observe(actions["guide"]), rewards, *ends, self.for_all({"is_success": arrived})

    def observe(self, heard):
        return {"guide": self.goal, "walker": {"place": np.float32(self.place / 2), "heard": heard}}

    def distance(self):
        return float(abs(CORNERS[self.goal] - self.place).sum())

    def for_all(self, value):
        return dict.fromkeys(self.possible_agents, value)
