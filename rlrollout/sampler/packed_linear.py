"""Linear layers whose weights are laid out for a CPU's matrix kernels once per swap, not once per decode step."""

import platform

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 64


class PackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.bias = layer.bias
        self.load(layer.weight)

    def load(self, weight: Tensor) -> None:
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _TYPICAL_ROWS)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")
        return outputs


def pack_linear_layers(module: nn.Module) -> dict[str, PackedLinear]:
    """Swaps the layers in place where that is faster, and returns them by the name of their weight."""
    sample = next(module.parameters())
    on_x86 = (
        sample.is_cpu and platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()
    )
    if not on_x86 or (sample.dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return {}
    packed = {}
    for name in [name for name, layer in module.named_modules() if type(layer) is nn.Linear]:
        layer = packed[f"{name}.weight"] = PackedLinear(module.get_submodule(name))  # type: ignore[arg-type]
        module.set_submodule(name, layer)
    return packed
