"""The tensors behind the prefix cache."""

from itertools import chain

from torch import Tensor


class KeyValuePool:
    """Each layer's keys and values by slot. It grows with use, so a small job takes little memory."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._size = 0
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def reserve(self, slots: int) -> bool:
        """Whether the tensors had to move."""
        if slots <= self._size:
            return False
        self._size = min(self._capacity, max(slots, 2 * self._size))
        for layer, (keys, values) in self._layers.items():
            self._layers[layer] = self._allocate(keys), self._allocate(values)
            self._layers[layer][0][: len(keys)], self._layers[layer][1][: len(values)] = keys, values
        return True

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            self._layers[layer] = self._allocate(keys), self._allocate(values)
        all_keys, all_values = self._layers[layer]
        return all_keys.index_copy_(0, slots, keys), all_values.index_copy_(0, slots, values)

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        for tensor in chain.from_iterable(self._layers.values()):
            tensor.index_copy_(0, targets, tensor.index_select(0, sources))

    def _allocate(self, like: Tensor) -> Tensor:
        return like.new_zeros(self._size, *like.shape[1:])  # unwritten slots are masked, but a mask does not hide NaN
