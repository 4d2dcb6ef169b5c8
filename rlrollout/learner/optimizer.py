"""AdamW on fp32 master weights, whatever precision the model computes in."""

import math
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rlrollout.config.schema import LearnerConfig

_STATE_FILE = "optimizer.safetensors"
_PASSES_IN_WORKING_TYPE = 4
_NUMBERS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 27}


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
        self._gradients: dict[str, Tensor] = {}
        self._passes = 0
        for name, weight in weights.items():
            weight.data = self.masters[name].to(dtype)
        self._adam = torch.optim.AdamW(
            self.masters.values(), betas=config.betas, weight_decay=config.weight_decay, fused=True
        )
        for master in self.masters.values():  # now, so that a model that is too large fails before any rollout
            moments = {key: torch.zeros_like(master) for key in ("exp_avg", "exp_avg_sq")}
            self._adam.state[master] = {"step": master.new_zeros(()), **moments}

    def begin(self) -> None:
        """Starts a gradient."""
        self._passes = 0
        self._gradients.clear()
        for weight in self._weights.values():
            weight.grad = None

    def backward(self, loss: Tensor) -> None:
        """A few passes add up in the model's own type, where they round no worse than one does."""
        if self._passes and self._passes % _PASSES_IN_WORKING_TYPE == 0:
            self.gradients(widen=True)
        loss.backward()
        self._passes += 1

    def gradients(self, *, widen: bool = False) -> dict[str, Tensor]:
        """What has been gathered so far."""
        for name, weight in self._weights.items():
            if weight.grad is None or (widen and weight.dtype == torch.float32):
                continue
            gradient, weight.grad = weight.grad, None
            if name in self._gradients:
                self._gradients[name].add_(gradient)
            else:
                self._gradients[name] = (gradient.float() if widen else gradient).to_dense()
        return self._gradients

    def update(self, rate: float) -> float:
        """Applies the gradient gathered so far, and returns its norm. One that is not finite changes nothing."""
        gradients = self.gradients()
        norms = [torch.linalg.vector_norm(gradient, dtype=torch.float32) for gradient in gradients.values()]
        at_once = _NUMBERS_AT_ONCE[norms[0].device.type]
        norm = float(torch.linalg.vector_norm(torch.stack(norms)))
        self._adam.param_groups[0]["lr"] = rate
        # A few tensors at a time, so that the whole gradient never exists in float32.
        while gradients and math.isfinite(norm):
            names, size = [], 0
            while gradients and size < at_once:
                name, gradient = gradients.popitem()
                wide = gradient.float()
                self.masters[name].grad = wide.mul_(self._max_norm / norm) if norm > self._max_norm else wide
                names.append(name)
                size += gradient.numel()
            self._adam.step()
            for name in names:
                self.masters[name].grad = None
                self._weights[name].data.copy_(self.masters[name])
        self.begin()
        return norm

    def forget(self) -> None:
        for state in self._adam.state.values():
            for tensor in state.values():
                tensor.zero_()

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
            self._adam.state[self.masters[name]][key].copy_(value)
