"""The weights of a small actor and its critic: two tanh networks, stacked so that one product serves both.

A layer's weight is [2, inputs, outputs], with the actor first. The critic's value is its first output.
"""

from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from rlrollout.config.control import UNTRAINED
from rlrollout.config.schema import Config
from rlrollout.errors import InputError, describe, not_found
from rlrollout.types import PolicyShape

Layers = dict[str, NDArray[np.float32]]  # "0.weight", "0.bias" and so on, then "log_std" if actions are continuous
Weights = dict[str, Layers]  # by policy

WEIGHTS_FILE = "policies.safetensors"
_ACTOR_GAIN = 0.01  # so that all actions start out about as likely


def activations(layers: Layers, observations: NDArray[Any], side: int | slice) -> list[NDArray[Any]]:
    """Each layer's input, and then the outputs: of the actor (0), the critic (1) or both."""
    values = [observations]
    for number in range(len(layers) // 2):
        if number:
            np.tanh(values[-1], out=values[-1])
        values.append(values[-1] @ layers[f"{number}.weight"][side])
        values[-1] += layers[f"{number}.bias"][side]
    return values


def starting_weights(config: Config, shapes: dict[str, PolicyShape]) -> Weights:
    chance = np.random.default_rng(config.run.seed)
    fresh = {policy: _fresh_layers(shape, config.control.hidden, chance) for policy, shape in shapes.items()}
    return fresh if config.model.name == UNTRAINED else read_weights(Path(config.model.name), fresh)


def write_weights(weights: Weights, folder: Path) -> None:
    save_file(_by_full_name(weights), folder / WEIGHTS_FILE)


def read_weights(folder: Path, like: Weights) -> Weights:
    if folder.is_absolute() and not folder.exists():
        raise not_found("model.name", folder)
    if not (folder / WEIGHTS_FILE).is_file():
        raise InputError(f"model.name: '{folder}' is no run of env.kind gymnasium. Leave it out for a new network.")
    try:
        stored = load_file(folder / WEIGHTS_FILE)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read '{folder / WEIGHTS_FILE}'. {describe(error)}") from None
    if {name: each.shape for name, each in stored.items()} != {n: w.shape for n, w in _by_full_name(like).items()}:
        raise InputError(
            f"The networks in '{folder}' do not fit this environment's spaces, control.hidden or control.policies."
        )
    return {policy: {name: stored[f"{policy}/{name}"] for name in layers} for policy, layers in like.items()}


def _by_full_name(weights: Weights) -> Layers:
    return {f"{policy}/{name}": each for policy, layers in weights.items() for name, each in layers.items()}


def _fresh_layers(shape: PolicyShape, hidden: list[int], chance: np.random.Generator) -> Layers:
    def orthogonal(inputs: int, outputs: int) -> NDArray[np.float64]:
        tall, triangle = np.linalg.qr(chance.standard_normal((max(inputs, outputs), min(inputs, outputs))))
        tall = tall * np.sign(np.diag(triangle))
        return tall if inputs >= outputs else tall.T

    layers = {}
    for number, (inputs, outputs) in enumerate(pairwise([shape.observations, *hidden, shape.actions])):
        gains = (_ACTOR_GAIN, 1.0) if number == len(hidden) else (2**0.5, 2**0.5)
        layers[f"{number}.weight"] = np.array([gain * orthogonal(inputs, outputs) for gain in gains], np.float32)
        layers[f"{number}.bias"] = np.zeros((2, 1, outputs), np.float32)
    return layers | ({"log_std": np.zeros(shape.actions, np.float32)} if shape.continuous else {})
