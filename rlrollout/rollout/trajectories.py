"""Turns each agent's steps into a policy's columns, with generalised advantage estimates."""

from itertools import chain
from typing import Any

import numpy as np

from rlrollout.batches import Columns
from rlrollout.config.control import ControlConfig
from rlrollout.sampler.small_policy import SmallPolicy

Trajectory = list[tuple[Any, ...]]  # one agent's steps in one episode, each with the fields below

_FIELDS = ("observations", "actions", "rewards", "terminated", "truncated", "next_observations")


def to_columns(trajectories: list[Trajectory], policy: SmallPolicy, version: int, config: ControlConfig) -> Columns:
    columns = dict(zip(_FIELDS, map(np.array, zip(*chain(*trajectories), strict=True)), strict=True))
    values = policy.values(columns["observations"])
    # Only termination makes the future worth nothing. At a time limit, or where a fragment ends, the critic is asked.
    ahead = np.where(columns["terminated"], 0.0, policy.values(columns["next_observations"]))
    surprises = (columns["rewards"] + config.gamma * ahead - values).tolist()
    decays = np.where(columns["terminated"] | columns["truncated"], 0.0, config.gamma * config.gae_lambda)
    decays[np.cumsum(list(map(len, trajectories))) - 1] = 0.0
    later = 0.0
    for row, decay in reversed(list(enumerate(decays.tolist()))):
        later = surprises[row] = surprises[row] + decay * later
    advantages = np.array(surprises, np.float32)
    return columns | {
        "logprobs": policy.logprobs(columns["observations"], columns["actions"]),
        "values": values,
        "advantages": advantages,
        "returns": advantages + values,
        "versions": np.full(len(values), version),
    }
