"""Linear layers whose weights are laid out for a CPU's matrix kernels once per swap, not once per decode step."""

from typing import Any

import torch
from torch import Tensor, nn

from rlrollout.model.lean_layers import has_onednn

_TYPICAL_ROWS = 64
_NUMBERS_IN_A_PIECE = 1 << 22  # packing cannot overwrite, and a huge block that is freed is seldom used again


class PackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.bias, self._rows_in_a_piece = layer.bias, max(128, _NUMBERS_IN_A_PIECE // layer.in_features // 128 * 128)
        self._dtype = layer.weight.dtype
        self.load(layer.weight)
        self._product = torch.ops.mkldnn._linear_pointwise.default

    @property
    def weight(self) -> Tensor:
        """Only the first piece: `peft` reads its type."""
        return self._pieces[0]

    def load(self, weight: Tensor) -> None:
        pieces = weight.detach().to("cpu", self._dtype).split(self._rows_in_a_piece)
        self._pieces: list[Tensor] = [torch.ops.mkldnn._reorder_linear_weight(piece, _TYPICAL_ROWS) for piece in pieces]

    def release(self) -> None:
        self._pieces = []

    def forward(self, inputs: Tensor) -> Tensor:
        if len(self._pieces) == 1:
            outputs: Tensor = self._product(inputs, self._pieces[0], self.bias, "none", [], "")
            return outputs
        outputs = torch.cat([self._product(inputs, piece, None, "none", [], "") for piece in self._pieces], -1)
        return outputs if self.bias is None else outputs.add_(self.bias)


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
