"""What several learners change about weights: gradients add up, and with FSDP each holds a part of every layer."""

import math
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from rlrollout.config.schema import LearnerConfig
from rlrollout.learner.optimizer import MasterOptimizer
from rlrollout.learner.team import Team


def shard_layers(module: Any, device: torch.device, dtype: torch.dtype, team: Team) -> None:
    """Embeddings and the output layer stay whole, since log-probs read the output layer's weight directly."""
    settings: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (team.size,)),
        "mp_policy": MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
        "reshard_after_forward": True,
    }
    for weight in module.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()  # the shards are the master weights
    for layer in [each for each in module.modules() if isinstance(each, GradientCheckpointingLayer)]:
        fully_shard(layer, **settings)
    module.to(device)
    whole = {weight for weight in module.parameters() if not isinstance(weight, DTensor)}
    fully_shard(module.base_model, ignored_params=whole, **settings)


class TeamOptimizer(MasterOptimizer):
    def __init__(self, weights: dict[str, nn.Parameter], dtype: torch.dtype, config: LearnerConfig, team: Team) -> None:
        self._team, self._whole_square = team, 0.0
        self._sharded = {name: weight for name, weight in weights.items() if isinstance(weight, DTensor)}
        parts = {name: nn.Parameter(weight.to_local().detach()) for name, weight in self._sharded.items()}
        super().__init__(weights | parts, dtype, config)
        for name, part in parts.items():
            part.data = self.masters[name]  # FSDP makes the working copy

    def backward(self, loss: Tensor) -> None:
        super().backward(loss)
        for name, weight in self._sharded.items():
            mean: Any = weight.grad
            part, gradient, weight.grad = self._weights[name], mean.to_local().mul_(self._team.size), None
            part.grad = gradient if part.grad is None else part.grad.add_(gradient)

    def update(self, rate: float) -> float:
        gradients = self.gradients()
        whole = sorted(gradients.keys() - self._sharded.keys())
        for name in whole:
            gradients[name] = gradients[name].float().contiguous()
            distributed.all_reduce(gradients[name])
        if self._sharded:
            self._whole_square = sum(float(gradients[name].norm()) ** 2 for name in whole)
        norm = super().update(rate)
        self._refresh_shards()
        return norm

    def refresh_working_copies(self) -> None:
        super().refresh_working_copies()
        self._refresh_shards()

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        if (like := self._sharded.get(name)) is None or not tensor.ndim:
            return tensor
        spread = DTensor.from_local(tensor, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
        gathered = spread.full_tensor()
        return gathered.cpu() if self._team.rank == 0 else tensor

    def part(self, name: str, tensor: Tensor) -> Tensor:
        if (like := self._sharded.get(name)) is None or not tensor.ndim:
            return tensor
        return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None).to_local()

    def _norm_of_all(self, norm: float) -> float:
        if not self._sharded:
            return norm
        square = sum(self._team.gather(norm**2)) - (self._team.size - 1) * self._whole_square
        return math.sqrt(abs(square))

    @torch.no_grad()
    def _refresh_shards(self) -> None:
        """FSDP may have moved a shard to storage of its own."""
        for name, weight in self._sharded.items():
            weight.to_local().copy_(self.masters[name])
