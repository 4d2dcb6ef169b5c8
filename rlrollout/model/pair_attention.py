"""Decode attention on a CPU as two sparse products, which read keys and values where they lie in the cache."""

import warnings
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlrollout.model.prefix_tree import Span

# Measured costs, in query-key pairs of a tile's dense product.
_SPARSE_PAIR, _GATHERED_KEY = 4, 9

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


def serves(tiles: list[list[Span]], weight: Tensor) -> bool:
    """Each span must be one token. Tiles are quicker where many sequences share most of their context."""
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return False
    keys = [sum(len(node.tokens) for node in {node for span in tile for node in span.node.path()}) for tile in tiles]
    in_tiles = sum(count * (len(tile) + _GATHERED_KEY) for count, tile in zip(keys, tiles, strict=True))
    return _SPARSE_PAIR * sum(span.node.end for tile in tiles for span in tile) < in_tiles


class _Pairs(NamedTuple):
    """A row for each head of each token, and in it a column for each key that it sees."""

    pattern: Tensor
    columns: Tensor
    starts: Tensor
    places: Tensor  # of each pair in `padded`
    padded: Tensor


class PairLayout:
    def __init__(self, spans: list[Span]) -> None:
        """Each span is the last token of its node."""
        leaves = [span.node for span in spans]
        self._paths = [np.concatenate([node.slots[: len(node.tokens)] for node in leaf.path()]) for leaf in leaves]
        self.tokens = torch.tensor([leaf.tokens[-1] for leaf in leaves])
        self.positions = torch.tensor([leaf.end - 1 for leaf in leaves])
        self.slots = torch.tensor([int(path[-1]) for path in self._paths])
        self._plans: dict[Hashable, _Pairs] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        """`query` is [tokens, heads, width], and the others are the whole cache: [slots, key heads, width]."""
        (tokens, heads, width), (slots, key_heads, _) = query.shape, key.shape
        if (shape := (heads, key_heads, slots, window)) not in self._plans:
            self._plans[shape] = self._plan(*shape)
        pattern, columns, starts, places, padded = self._plans[shape]
        queries, keys = query.reshape(-1, width), key.view(-1, width).T
        scores = torch.sparse.sampled_addmm(pattern, queries, keys, beta=0, alpha=scale).values()
        if softcap is not None:
            scores = scores.div_(softcap).tanh_().mul_(softcap)
        padded.view(-1).scatter_(0, places, scores)
        weights = padded.softmax(-1).view(-1).gather(0, places)
        outputs, *_ = torch.embedding_bag(value.view(-1, width), columns, starts, False, 0, False, weights, True)
        return outputs.view(1, tokens, heads, width)

    def _plan(self, heads: int, key_heads: int, slots: int, window: int | None) -> _Pairs:
        seen = [np.sort(path[-(window or len(path)) :]) for path in self._paths]
        key_head = np.arange(heads)[:, None] // (heads // key_heads)
        columns = torch.from_numpy(np.concatenate([(path * key_heads + key_head).ravel() for path in seen]))
        lengths = np.repeat([len(path) for path in seen], heads)
        starts, real = torch.from_numpy(np.cumsum([0, *lengths])), np.arange(lengths.max()) < lengths[:, None]
        size = len(lengths), slots * key_heads
        pattern = torch.sparse_csr_tensor(starts, columns, torch.zeros(len(columns)), size, check_invariants=False)
        places = torch.from_numpy(np.flatnonzero(real))
        return _Pairs(pattern, columns, starts, places, torch.full(real.shape, -torch.inf))
