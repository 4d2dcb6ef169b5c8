"""Linear layers whose weights are laid out for a CPU's matrix kernels once per swap, not once per decode step."""

from typing import Any

import torch
from torch import Tensor, nn

from rlrollout.model.lean_layers import has_onednn

_TYPICAL_ROWS = 64


class PackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.bias = layer.bias
        self.load(layer.weight)
        self._product = torch.ops.mkldnn._linear_pointwise.default

    def load(self, weight: Tensor) -> None:
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)

    def release(self) -> None:
        self.weight = None

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self._product(inputs, self.weight, self.bias, "none", [], "")
        return outputs


def pack_linear_layers(module: nn.Module) -> dict[str, PackedLinear]:
    """Swaps the layers in place where that is faster, and returns them by the name of their weight."""
    sample = next(module.parameters())
    if not (sample.is_cpu and has_onednn(sample.dtype)):
        return {}
    packed = {}
    for name in [name for name, layer in module.named_modules() if type(layer) is nn.Linear]:
        plain: Any = module.get_submodule(name)
        layer = packed[f"{name}.weight"] = PackedLinear(plain)
        module.set_submodule(name, layer)
        plain.weight = None  # now, since the layer itself waits for the garbage collector
    return packed
