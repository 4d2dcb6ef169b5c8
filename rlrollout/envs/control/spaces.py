"""Between an agent's Gymnasium spaces and the flat numbers of a network."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rlrollout.errors import InputError
from rlrollout.types import PolicyShape


class AgentSpaces:
    """Bounded continuous actions are scaled, so that the network's -1 and 1 are the bounds."""

    def __init__(self, observations: Any, actions: Any) -> None:
        if not isinstance(observations, spaces.Space) or not observations.is_np_flattenable:
            raise InputError(f"env: observations in {observations} cannot be flattened to a fixed size.")
        self._observations, self._actions = observations, actions
        self._flat_already = isinstance(observations, spaces.Box)
        if isinstance(actions, spaces.Discrete):
            self.shape = PolicyShape(spaces.flatdim(observations), int(actions.n), continuous=False)
            self._first = int(actions.start)
        elif isinstance(actions, spaces.Box) and np.issubdtype(actions.dtype, np.floating):
            self.shape = PolicyShape(spaces.flatdim(observations), spaces.flatdim(actions), continuous=True)
            bounded = actions.bounded_below & actions.bounded_above
            low, high = np.where(bounded, actions.low, -1.0), np.where(bounded, actions.high, 1.0)
            self._centre, self._reach = low / 2 + high / 2, high / 2 - low / 2
        else:
            raise InputError(f"env: actions must be Discrete, or a Box of floats, and these are {actions}.")

    def flatten(self, observation: Any) -> NDArray[np.float32]:
        """Always a copy: an environment may go on changing the array that it returned."""
        flat = observation if self._flat_already else spaces.flatten(self._observations, observation)
        return np.array(flat, np.float32).reshape(self.shape.observations)

    def action(self, chosen: Any) -> Any:
        if not self.shape.continuous:
            return self._first + chosen
        space = self._actions
        scaled = self._centre + self._reach * np.reshape(chosen, space.shape)
        return np.clip(scaled, space.low, space.high).astype(space.dtype)
