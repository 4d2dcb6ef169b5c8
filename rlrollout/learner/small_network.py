"""A small actor and its critic, with gradients."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlrollout.model.small_network import Layers, activations


class _Layers(torch.autograd.Function):
    """In NumPy, whose products and tanh take a third of torch's time at this size."""

    @staticmethod
    def forward(ctx: Any, flat: Tensor, observations: Tensor, network: "ActorCritic") -> tuple[Tensor, Tensor]:
        """The actor's outputs, a row for each, and the critic's values."""
        *ctx.inputs, outputs = activations(network.parts, observations.numpy(), slice(None))
        ctx.network, ctx.shape = network, outputs.shape
        return torch.from_numpy(outputs[0].T.copy()), torch.from_numpy(outputs[1, :, 0].copy())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        whole, upstream = torch.zeros_like(ctx.network.flat), np.zeros(ctx.shape, np.float32)
        upstream[0], upstream[1, :, 0] = gradients[0].numpy().T, gradients[1].numpy()
        layers, parts, ones = ctx.network.parts, ctx.network.named(whole), np.ones(ctx.shape[1], np.float32)
        for number, inputs in reversed(list(enumerate(ctx.inputs))):
            np.matmul(inputs.mT, upstream, out=parts[f"{number}.weight"])
            np.matmul(ones, upstream, out=parts[f"{number}.bias"][:, 0])
            if number:
                upstream = upstream @ layers[f"{number}.weight"].mT
                upstream *= np.subtract(1, np.square(inputs, out=inputs), out=inputs)
        return whole, None, None


class ActorCritic:
    """All its weights are one parameter: at this size, time goes by the number of operations."""

    def __init__(self, layers: Layers) -> None:
        self._places, size = {}, 0
        for name, each in layers.items():
            self._places[name] = slice(size, size := size + each.size), each.shape
        self.flat = nn.Parameter(torch.empty(size))
        self.parts = self.named(self.flat)
        self.load(layers)

    def named(self, flat: Tensor) -> Layers:
        """Views of its parts."""
        numbers = flat.detach().numpy()
        return {name: numbers[place].reshape(shape) for name, (place, shape) in self._places.items()}

    def load(self, layers: Layers) -> None:
        for name, part in self.parts.items():
            part[:] = layers[name]

    def layers(self) -> Layers:
        return self.named(self.flat.clone())

    def judge(self, observations: Tensor, actions: Tensor, with_entropy: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """The actions' log-probs, the observations' values, and the mean entropy."""
        outputs, values = _Layers.apply(self.flat, observations, self)
        if "log_std" in self._places:
            log_std = self.flat[self._places["log_std"][0]]
            log_scale = log_std.sum() + len(log_std) * math.log(math.tau) / 2
            logprobs = ((actions - outputs.T) / log_std.exp()).square().sum(1) / -2 - log_scale
            return logprobs, values, log_scale + len(log_std) / 2 if with_entropy else None
        every = outputs.log_softmax(0)
        entropy = (every.exp() * every).sum() / -len(values) if with_entropy else None
        return every.gather(0, actions[None]).squeeze(0), values, entropy
