"""Decode attention on a CPU as two sparse products, which read keys and values where they lie in the cache."""

import warnings
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlrollout.model.prefix_tree import Indices, Span

# Measured costs, in query-key pairs of a tile's dense product.
_SPARSE_PAIR, _GATHERED_KEY = 3, 9

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


def serves(tiles: list[list[Span]], weight: Tensor) -> bool:
    """Each span must be one token. Tiles are quicker where many sequences share most of their context."""
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return False
    keys = [sum(len(node.tokens) for node in {node for span in tile for node in span.node.path()}) for tile in tiles]
    in_tiles = sum(count * (len(tile) + _GATHERED_KEY) for count, tile in zip(keys, tiles, strict=True))
    lengths = [span.node.end for tile in tiles for span in tile]
    return _SPARSE_PAIR * sum(lengths) + len(lengths) * max(lengths) < in_tiles  # the softmax is padded


class _Pairs(NamedTuple):
    """A row for each head of each token, and in it a column for each key that it sees."""

    pattern: Tensor  # in the order of the slots, as the sparse format requires
    pattern_places: Tensor  # in `padded`
    columns: Tensor  # in the order of the tokens, so that no sum depends on where the cache put them
    starts: Tensor
    places: Tensor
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
        pattern, pattern_places, columns, starts, places, padded = self._plans[shape]
        queries, keys = query.reshape(-1, width), key.view(-1, width).T
        scores = torch.sparse.sampled_addmm(pattern, queries, keys, beta=0, alpha=scale).values()
        if softcap is not None:
            scores = scores.div_(softcap).tanh_().mul_(softcap)
        padded.view(-1).scatter_(0, pattern_places, scores)
        weights = padded.softmax(-1).view(-1).gather(0, places)
        outputs, *_ = torch.embedding_bag(value.view(-1, width), columns, starts, False, 0, False, weights, True)
        return outputs.view(1, tokens, heads, width)

    def _plan(self, heads: int, key_heads: int, slots: int, window: int | None) -> _Pairs:
        seen = [path[-(window or len(path)) :] for path in self._paths]
        orders, longest = [path.argsort() for path in seen], max(map(len, seen))
        key_head = np.arange(heads)[:, None] // (heads // key_heads)
        row_places = np.arange(len(seen) * heads).reshape(-1, heads, 1) * longest
        columns = [path * key_heads + key_head for path in seen]
        places = [rows + np.arange(len(path)) for rows, path in zip(row_places, seen, strict=True)]
        sorted_columns, sorted_places = (
            _joined(block[:, order] for block, order in zip(blocks, orders, strict=True))
            for blocks in (columns, places)
        )
        starts = torch.from_numpy(np.cumsum([0, *np.repeat([len(path) for path in seen], heads)]))
        size, nothing = (row_places.size, slots * key_heads), torch.zeros(len(sorted_columns))
        pattern = torch.sparse_csr_tensor(starts, sorted_columns, nothing, size, check_invariants=False)
        padded = torch.full((row_places.size, longest), -torch.inf)
        return _Pairs(pattern, sorted_places, _joined(columns), starts, _joined(places), padded)


def _joined(blocks: Iterable[Indices]) -> Tensor:
    return torch.from_numpy(np.concatenate([block.ravel() for block in blocks]))
