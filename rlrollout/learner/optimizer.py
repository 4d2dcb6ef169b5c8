"""AdamW on fp32 master weights, whatever precision the model computes in."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim.adamw import adamw

from rlrollout.config.schema import LearnerConfig
from rlrollout.model.allocator import is_huge

_STATE_FILE = "optimizer.safetensors"
_PASSES_IN_WORKING_TYPE = 4
_NUMBERS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 27}


class _Piece(NamedTuple):
    """The same stretch of a weight's tensors."""

    weight: Tensor
    master: Tensor
    gradient: Tensor
    mean: Tensor
    square: Tensor
    step: Tensor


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
        self._weights, self._config = weights, config
        self.masters = {name: weight.detach().float() for name, weight in weights.items()}
        self._gradients: dict[str, Tensor] = {}
        self._kept: dict[tuple[str, torch.dtype], Tensor] = {}
        self._passes = 0
        for name, weight in weights.items():
            weight.data = self.masters[name].to(dtype)
        self._state = {  # now, so that a model that is too large fails before any rollout
            name: {"step": m.new_zeros(()), "exp_avg": torch.zeros_like(m), "exp_avg_sq": torch.zeros_like(m)}
            for name, m in self.masters.items()
        }

    @contextmanager
    def borrowing(self, buffers: dict[str, Tensor]) -> Iterator[None]:
        """Meanwhile the gradients of these huge weights lie in them."""
        own = self._kept
        self._kept = own | {(name, buffer.dtype): buffer for name, buffer in buffers.items()}
        try:
            yield
        finally:
            self._drop_gradients()
            self._kept = {key: kept for key, kept in self._kept.items() if kept is not buffers.get(key[0])} | own

    def begin(self) -> None:
        """Starts a gradient."""
        self._drop_gradients()
        self._reserve_gradients()

    def backward(self, loss: Tensor) -> None:
        """A few passes add up in the model's own type, where they round no worse than one does."""
        if self._passes and self._passes % _PASSES_IN_WORKING_TYPE == 0:
            self.gradients(widen=True)
        self._reserve_gradients()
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
            elif widen and is_huge(weight):
                self._gradients[name] = self._kept_buffer(name, torch.float32).copy_(gradient)
            else:
                self._gradients[name] = (gradient.float() if widen else gradient).to_dense()
        return self._gradients

    def update(self, rate: float) -> float:
        """Applies the gradient gathered so far, and returns its norm. One that is not finite changes nothing."""
        gradients, config = self.gradients(), self._config
        at_once = _NUMBERS_AT_ONCE[next(iter(gradients.values())).device.type]
        pieces = [piece for name, gradient in gradients.items() for piece in self._cut(name, gradient, at_once)]
        steps = [self._state[name]["step"] for name in gradients]
        self._drop_gradients()  # from here only its pieces hold a gradient, so each is freed once it is applied
        norms = [torch.linalg.vector_norm(piece.gradient, dtype=torch.float32) for piece in pieces]
        norm = self._norm_of_all(math.hypot(*torch.stack(norms).tolist()))
        if math.isfinite(norm):
            # A few pieces at a time, so that the whole gradient never exists in float32.
            while pieces:
                some, size = [], 0
                while pieces and size < at_once:
                    some.append(pieces.pop())
                    size += some[-1].gradient.numel()
                self._step(some, rate, config.max_grad_norm / norm if norm > config.max_grad_norm else None)
            torch._foreach_add_(steps, 1)
        return norm

    def forget(self) -> None:
        for state in self._state.values():
            for tensor in state.values():
                tensor.zero_()

    def refresh_working_copies(self) -> None:
        for name, weight in self._weights.items():
            weight.data.copy_(self.masters[name])

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        """From this learner's part of a weight, or of its state. Learners that shard call this together."""
        return tensor

    def part(self, name: str, tensor: Tensor) -> Tensor:
        return tensor

    def save(self, folder: Path | None) -> None:
        entries = ((name, key, value) for name, state in self._state.items() for key, value in state.items())
        tensors = {f"{name}/{key}": self.whole(name, value) for name, key, value in entries}
        if folder:
            save_file(tensors, folder / _STATE_FILE)

    def restore(self, folder: Path) -> None:
        for entry, value in load_file(folder / _STATE_FILE).items():
            name, _, key = entry.partition("/")
            self._state[name][key].copy_(self.part(name, value))

    def _norm_of_all(self, norm: float) -> float:
        return norm

    def _drop_gradients(self) -> None:
        self._passes = 0
        self._gradients.clear()
        for weight in self._weights.values():
            weight.grad = None

    def _reserve_gradients(self) -> None:
        """Made during a backward pass, they would split up the memory that the next pass's activations need."""
        for name, weight in self._weights.items():
            if weight.grad is None and weight.is_cpu:
                room = self._kept_buffer(name, weight.dtype) if is_huge(weight) else torch.empty_like(weight)
                weight.grad = room.zero_()

    def _kept_buffer(self, name: str, dtype: torch.dtype) -> Tensor:
        if (name, dtype) not in self._kept:
            self._kept[name, dtype] = torch.empty_like(self.masters[name], dtype=dtype)
        return self._kept[name, dtype]

    def _cut(self, name: str, gradient: Tensor, size: int) -> list[_Piece]:
        weight, state = self._weights[name].data, self._state[name]
        whole = (weight, self.masters[name], gradient.contiguous(), state["exp_avg"], state["exp_avg_sq"])
        small = gradient.numel() <= size
        parts = [whole] if small else zip(*(tensor.view(-1).split(size) for tensor in whole), strict=True)
        return [_Piece._make((*part, state["step"].clone())) for part in parts]

    def _step(self, pieces: list[_Piece], rate: float, scale: float | None) -> None:
        weights, masters, gradients, means, squares, steps = map(list, zip(*pieces, strict=True))
        gradients, (beta1, beta2) = [gradient.float() for gradient in gradients], self._config.betas
        if scale is not None:
            torch._foreach_mul_(gradients, scale)
        adamw(
            masters, gradients, means, squares, [], steps, fused=True, amsgrad=False, maximize=False,
            lr=rate, beta1=beta1, beta2=beta2, eps=1e-8, weight_decay=self._config.weight_decay,
        )  # fmt: skip
        torch._foreach_copy_(weights, masters)
