"""The start of a prompt that several passes share. It is computed once, and its backward pass follows theirs."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from rlrollout.model.network import Network
from rlrollout.model.prefix_tree import Node, common_length


class KeysAndValues:
    """A store for `tree_attention`: it takes down a stem's, or puts them in front of a later pass's own."""

    def __init__(self, earlier: dict[int, Tensor] | None = None) -> None:
        self._earlier = earlier
        self.layers: dict[int, Tensor] = {}  # keys on values

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if self._earlier is None:
            self.layers.setdefault(layer, torch.stack([keys, values]))  # a recomputed layer comes again
            return keys, values
        earlier_keys, earlier_values = self._earlier[layer].to(keys.dtype)
        return torch.cat([earlier_keys, keys]), torch.cat([earlier_values, values])


class Stem:
    def __init__(self, tokens: list[int], network: Network) -> None:
        self.tokens = tokens
        node = Node().extend(tokens)
        node.slots = np.arange(len(tokens))
        self._layout = network.lay_out_nodes([node])
        self._held_for: Network | None = None
        self._computed = KeysAndValues()
        self._lent: dict[int, Tensor] = {}

    def store(self, network: Network) -> KeysAndValues:
        """For a pass that goes on from here. Unless the stem is held, that pass computes it too."""
        return KeysAndValues(self._lent if network is self._held_for else self._compute(network, KeysAndValues()))

    def hold(self, network: Network) -> None:
        """From now on, passes leave their gradients at the stem's keys and values, in float32."""
        self._held_for, computed = network, self._compute(network, self._computed)
        self._lent = {layer: each.detach().float().requires_grad_() for layer, each in computed.items()}

    def handed_back(self) -> Tensor:
        """A loss whose gradient is what those passes left."""
        left = {layer: lent.grad for layer, lent in self._lent.items() if lent.grad is not None}
        products = [(self._computed.layers[layer] * gradient).sum() for layer, gradient in left.items()]
        return torch.stack(products).sum().requires_grad_()  # adapters may all lie after the last keys

    def release(self) -> None:
        self._computed.layers.clear()  # a recomputed layer's graph holds the store: a cycle that nothing collects
        self._held_for, self._lent = None, {}

    def _compute(self, network: Network, store: KeysAndValues) -> dict[int, Tensor]:
        network.hidden_states(self._layout, store)
        return store.layers


def choose_stems(starts: list[list[int]], cost_of_a_pass: int) -> list[tuple[int, int]]:
    """Cuts passes, given by what each could leave to a stem, into the runs that save most tokens.

    Each run is a number of passes and the length of their stem, which is 0 where one would not pay.
    """
    with_next = [common_length(*pair) for pair in pairwise(starts)]
    best: list[tuple[int, list[tuple[int, int]]]] = [(0, [])]  # for each number of first passes: the saving, the runs
    for last in range(len(starts)):
        saving, before, run, length = best[last][0], last, (1, 0), len(starts[last])
        for first in reversed(range(last)):
            if not (length := min(length, with_next[first])):
                break
            if (total := best[first][0] + (last - first) * length - cost_of_a_pass) > saving:
                saving, before, run = total, first, (last - first + 1, length)
        best.append((saving, [*best[before][1], run]))
    return best[-1][1]
