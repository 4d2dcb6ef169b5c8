"""Linear layers laid out for decoding: those with one input are one product, which a CPU also packs at each swap."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from rlrollout.model.products import Products, has_onednn

_NUMBERS_IN_A_PIECE = 1 << 22  # packing cannot overwrite, and a huge block that is freed is seldom used again
_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def _follows(part: Tensor, before: Tensor) -> bool:
    together = part.untyped_storage().data_ptr() == before.untyped_storage().data_ptr()
    return together and part.data_ptr() == before.data_ptr() + before.nbytes


class SharedProduct(ABC):
    """The weights of layers that are given the same input, as one matrix."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        self._sizes = [layer.out_features for layer in layers]
        self._inputs: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}

    def outputs(self, place: int, inputs: Tensor) -> Tensor:
        """The first layer that is called computes them all."""
        if inputs is not self._inputs or place not in self._unclaimed:
            whole = self._whole(inputs)
            self._unclaimed = dict(enumerate(whole.split_with_sizes(self._sizes, -1) if self._sizes[1:] else [whole]))
        outputs = self._unclaimed.pop(place)
        self._inputs = inputs if self._unclaimed else None
        return outputs

    @abstractmethod
    def _whole(self, inputs: Tensor) -> Tensor: ...


class JoinedProduct(SharedProduct):
    """The layers' own weights become views of it, so it takes no memory, and follows a swap that is made in place."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        super().__init__(layers)
        self._weight = self._join([layer.weight for layer in layers])
        self._bias = None if layers[0].bias is None else self._join([layer.bias for layer in layers])

    def _join(self, parts: list[Tensor]) -> Tensor:
        first = parts[0].detach()
        if all(map(_follows, parts[1:], parts)):  # frozen, and joined for another sampler already
            return first.as_strided((sum(self._sizes), *first.shape[1:]), first.stride())
        whole = torch.cat([part.detach() for part in parts])
        for part, view in zip(parts, whole.split_with_sizes(self._sizes), strict=True):
            part.data = view
        return whole

    def _whole(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, self._weight, self._bias)


class PackedProduct(SharedProduct):
    def __init__(self, layers: Sequence[nn.Linear], products: Products) -> None:
        super().__init__(layers)
        self._rows_in_a_piece = max(128, _NUMBERS_IN_A_PIECE // layers[0].in_features // 128 * 128)
        self.dtype, self._pack = layers[0].weight.dtype, products.for_decoding
        self.load([layer.weight for layer in layers])

    def load(self, weights: Sequence[Tensor]) -> None:
        whole = (torch.cat(list(weights)) if len(weights) > 1 else weights[0]).detach().to("cpu", self.dtype)
        self.release()
        self._pieces = list(map(self._pack, whole.split(self._rows_in_a_piece)))

    def release(self) -> None:
        self._pieces = []

    def _whole(self, inputs: Tensor) -> Tensor:
        parts = [piece(inputs) for piece in self._pieces]
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


class PackedLinear(nn.Module):
    def __init__(self, product: PackedProduct, place: int, bias: Tensor | None) -> None:
        super().__init__()
        self._shared, self._place, self.bias = product, place, bias
        self.weight = torch.empty(0, dtype=product.dtype)  # `peft` reads its type

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self._shared.outputs(self._place, inputs)
        return outputs if self.bias is None else outputs.add_(self.bias)


def pack_linear_layers(module: nn.Module, products: Products) -> dict[tuple[str, ...], PackedProduct]:
    """Swaps the layers in place where that is faster, and returns the products by the names of their weights."""
    sample = next(module.parameters())
    if not (sample.is_cpu and has_onednn(sample.dtype)):
        return {}
    packed = {}
    for names in list(_families(module)):
        plain: list[Any] = [module.get_submodule(name) for name in names]
        product = packed[tuple(f"{name}.weight" for name in names)] = PackedProduct(plain, products)
        for place, (name, layer) in enumerate(zip(names, plain, strict=True)):
            module.set_submodule(name, PackedLinear(product, place, layer.bias))
            layer.weight = None  # now, since the layer itself waits for the garbage collector
    return packed


def join_linear_layers(module: nn.Module) -> None:
    """For a GPU, where a small product costs what its launch does."""
    for names in _families(module):
        if len(layers := [cast(nn.Linear, module.get_submodule(name)) for name in names]) > 1:
            product = JoinedProduct(layers)
            for place, layer in enumerate(layers):
                layer.forward = partial(product.outputs, place)  # type: ignore[method-assign]


def _families(module: nn.Module) -> Iterator[list[str]]:
    for path, parent in module.named_modules():
        alone = [name for name, layer in parent.named_children() if type(layer) is nn.Linear]
        joint = [family for family in _SAME_INPUT if set(family) <= set(alone)]
        for family in (*joint, *((name,) for name in alone if not any(name in each for each in joint))):
            yield [f"{path}.{name}".removeprefix(".") for name in family]
