"""AdamW on fp32 master weights, whatever precision the model computes in."""

import math
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rlrollout.config.schema import LearnerConfig

_STATE_FILE = "optimizer.safetensors"


def default_rate(parameters: int, lora: bool) -> float:
    """2e-5 at 135M parameters, falling to 1e-6 at 7B; ten times that for LoRA."""
    full = max(1e-6, 2e-5 * (135e6 / parameters) ** 0.76)
    return float(f"{min(1e-3, full * (10 if lora else 1)):.1e}")


def scheduled_share(config: LearnerConfig, step: int, steps: int) -> float:
    """The share of the full rate for `step`, which counts from 1."""
    if step <= config.warmup_steps:
        return step / (config.warmup_steps + 1)
    progress = (step - 1 - config.warmup_steps) / max(1, steps - config.warmup_steps)
    return {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[config.schedule]


class MasterOptimizer:
    def __init__(self, weights: dict[str, nn.Parameter], dtype: torch.dtype, config: LearnerConfig) -> None:
        """Takes the masters from `weights`, then turns those into working copies of type `dtype`."""
        self._weights, self._max_norm = weights, config.max_grad_norm
        self.masters = {name: weight.detach().float() for name, weight in weights.items()}
        for name, weight in weights.items():
            master = self.masters[name]
            weight.data = master.to(dtype)
            master.grad = torch.zeros_like(master)
            weight.register_post_accumulate_grad_hook(partial(_move_gradient, master.grad))
        self._adam = torch.optim.AdamW(
            self.masters.values(), betas=config.betas, weight_decay=config.weight_decay, fused=True
        )

    def update(self, rate: float) -> float:
        """Applies the gradient gathered so far, and returns its norm. One that is not finite changes nothing."""
        norm = float(nn.utils.clip_grad_norm_(self.masters.values(), self._max_norm))
        if math.isfinite(norm):
            self._adam.param_groups[0]["lr"] = rate
            self._adam.step()
            self.refresh_working_copies()
        self._adam.zero_grad(set_to_none=False)
        return norm

    def forget(self) -> None:
        self._adam.state.clear()

    def refresh_working_copies(self) -> None:
        for name, weight in self._weights.items():
            weight.data.copy_(self.masters[name])

    def save(self, folder: Path) -> None:
        state = self._adam.state
        tensors = {
            f"{name}/{key}": value for name, m in self.masters.items() for key, value in state.get(m, {}).items()
        }
        save_file(tensors, folder / _STATE_FILE)

    def restore(self, folder: Path) -> None:
        for entry, value in load_file(folder / _STATE_FILE).items():
            name, _, key = entry.partition("/")
            master = self.masters[name]
            self._adam.state[master][key] = value.to(master.device, copy=True)


def _move_gradient(total: Tensor, weight: Tensor) -> None:
    # Micro-batches add up in fp32, and the model never holds a second full set of gradients.
    assert weight.grad is not None
    total.add_(weight.grad)
    weight.grad = None
