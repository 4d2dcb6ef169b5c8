"""A small network as it acts. NumPy is quicker than torch at this size, and a worker starts without torch."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlrollout.model.small_network import Layers, activations

Array = NDArray[Any]

_ACTOR, _CRITIC = 0, 1


class SmallPolicy:
    def __init__(self, layers: Layers) -> None:
        self._layers, self._log_std = layers, layers.get("log_std")
        self._actions = layers[f"{len(layers) // 2 - 1}.bias"].shape[-1]

    def values(self, observations: Array) -> Array:
        return self._outputs(_CRITIC, observations)[:, 0]

    def choose(self, observations: Array, temperature: float, chance: np.random.Generator) -> Array:
        outputs = self._outputs(_ACTOR, observations)
        if self._log_std is not None:
            noise = chance.standard_normal(outputs.shape, np.float32)
            return np.asarray(outputs + temperature * np.exp(self._log_std) * noise)
        return np.asarray((outputs + temperature * chance.gumbel(size=outputs.shape)).argmax(1))

    def logprobs(self, observations: Array, actions: Array) -> Array:
        outputs = self._outputs(_ACTOR, observations)
        if self._log_std is not None:
            distances = (actions - outputs) * np.exp(-self._log_std)
            return np.asarray((-(distances**2) / 2 - self._log_std - math.log(math.tau) / 2).sum(1))
        return np.asarray(outputs[np.arange(len(actions)), actions] - np.logaddexp.reduce(outputs, 1))

    def _outputs(self, side: int, values: Array) -> Array:
        return activations(self._layers, values, side)[-1]


class UniformPolicy(SmallPolicy):
    """Acts at random, and keeps the critic."""

    def choose(self, observations: Array, temperature: float, chance: np.random.Generator) -> Array:
        if self._log_std is None:
            return chance.integers(self._actions, size=len(observations))
        return chance.uniform(-1, 1, (len(observations), self._actions)).astype(np.float32)

    def logprobs(self, observations: Array, actions: Array) -> Array:
        each = -math.log(self._actions) if self._log_std is None else -self._actions * math.log(2)
        return np.full(len(actions), each, np.float32)
