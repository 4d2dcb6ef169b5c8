"""Lays the tokens of a prefix tree out for one forward pass, so that attention follows the tree.

Tokens come in tiles of neighbours. A tile attends to the union of its tokens' ancestors, under a mask, and tiles of
like size are padded into one batch. The cost follows the tree's depth, not its size.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rlrollout.model.prefix_tree import Indices, Node, Span

_KEY_ROUNDING = 32  # each new shape costs the matrix library a kernel
_SHORTEST_TRUNK = 2048  # from here a fused kernel beats tiles, which each gather their whole path
_FREE_PADDING = 4096  # query-key pairs that cost about as much as one more batch of tiles


class _Tile(NamedTuple):
    rows: Indices
    query_positions: Indices
    slots: Indices
    key_positions: Indices
    related: NDArray[np.bool_]  # [queries, keys]: the key's node lies on the query's path


@dataclass
class TileBatch:
    rows: Tensor  # [tiles, queries]
    slots: Tensor  # [tiles, keys]
    query_positions: Tensor
    key_positions: Tensor
    related: Tensor  # [tiles, queries, keys]

    def mask(self, window: int | None, dtype: torch.dtype, group: int) -> Tensor:
        """Additive, [tiles, 1, queries x group, keys], where `group` query heads share a key head."""
        queries, keys = self.query_positions[:, :, None], self.key_positions[:, None, :]
        visible = self.related & (keys <= queries)
        if window is not None:
            visible &= keys > queries - window
        additive = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
        return additive[:, None, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3)


class Layout:
    def __init__(
        self,
        tiles: list[list[Span]],
        device: torch.device,
        *,
        spare_slot: int | None = None,
        ahead: int = 0,
        trunk: int = 0,
    ) -> None:
        """With `spare_slot`, it is padded to one of a few shapes, and the padding's keys are written there.

        The keys reach `ahead` slots past each span, so that the layout also serves that many later decode steps.
        The first `trunk` tiles get no batch: they are one stretch of a sequence, for plain causal attention.
        """
        built, row = [], 0
        for spans in tiles:
            built.append(_build_tile(spans, row, ahead))
            row += len(built[-1].rows)
        spans = [span for tile in tiles for span in tile]
        padding = 0 if spare_slot is None else _bucket(row, 8) - row
        tokens = np.array([t for node, first, last in spans for t in node.tokens[first:last]], np.int64)
        self.tokens = _join([tokens, np.zeros(padding, np.int64)], device)
        self.slots = _join([*(node.slots[a:b] for node, a, b in spans), np.full(padding, spare_slot or 0)], device)
        self.positions = _join([*(tile.query_positions for tile in built), np.zeros(padding, np.int64)], device)

        self.trunk_slots = torch.from_numpy(built[trunk - 1].slots).to(device) if trunk else None  # from its start
        self.trunk_rows, built = sum(len(tile.rows) for tile in built[:trunk]), built[trunk:]
        self.batches: list[TileBatch] = []
        # For each token: where its tile starts among the batches' joined rows, its place in it, and the tile's height.
        places, offset = np.zeros((3, row + padding), np.int64), 0
        max_pairs = 1 << (18 if device.type == "cpu" else 24)
        for batch in _batch_by_size(built, max_pairs) if spare_slot is None else [built]:
            self.batches.append(_pad(batch, device, bucketed=spare_slot is not None))
            height = self.batches[-1].rows.shape[1]
            for tile in batch:
                places[0, tile.rows], places[1, tile.rows], places[2, tile.rows] = offset, range(len(tile.rows)), height
                offset += height
        self.places = torch.from_numpy(places[:, self.trunk_rows :]).to(device)
        self.pairs = sum(batch.related.numel() for batch in self.batches)
        self.derived: dict[Hashable, Any] = {}  # what one layer works out for the others

    def tensors(self) -> list[Tensor]:
        own = [self.tokens, self.slots, self.positions, self.places]
        return own + [tensor for batch in self.batches for tensor in vars(batch).values()]


def trunk_tiles(tiles: list[list[Span]]) -> int:
    """How many of the first tiles are one stretch of a sequence, if that is long enough to gain from it."""
    last: Node | None = None
    count, start = 0, tiles[0][0].node.start + tiles[0][0].first
    reached, least = start, start + max(_SHORTEST_TRUNK, start)  # the kernel also pays for what lies before it
    for tile in tiles:
        for node, first, end in tile:
            follows = node is last or last is None or node.parent is last
            if not (follows and node.start + first == reached):
                return count if reached >= least else 0
            last, reached = node, node.start + end
        count += 1
    return count if reached >= least else 0


def _bucket(size: int, least: int) -> int:
    """The next of 1, 1.5, 2, 3, 4, 6... times `least`."""
    power = least << ((size - 1) // least).bit_length()
    return power * 3 // 4 if least < power // 2 and size <= power * 3 // 4 else power


def _join(arrays: list[Indices], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays)).to(device)


def _build_tile(spans: list[Span], first_row: int, ahead: int) -> _Tile:
    needed: dict[Node, int] = {}
    paths = [span.node.path() for span in spans]
    for span, path in zip(spans, paths, strict=True):
        for node in path:
            needed[node] = max(needed.get(node, 0), span.last + ahead if node is span.node else len(node.tokens))
    column = {node: index for index, node in enumerate(needed)}
    on_path = np.zeros((len(spans), len(needed)), np.bool_)
    for index, path in enumerate(paths):
        on_path[index, [column[node] for node in path]] = True
    query_counts, key_counts = [last - first for _, first, last in spans], list(needed.values())
    return _Tile(
        rows=np.arange(first_row, first_row + sum(query_counts)),
        query_positions=np.concatenate([np.arange(n.start + first, n.start + last) for n, first, last in spans]),
        slots=np.concatenate([node.slots[:count] for node, count in needed.items()]),
        key_positions=np.concatenate([np.arange(node.start, node.start + count) for node, count in needed.items()]),
        related=on_path.repeat(key_counts, axis=1).repeat(query_counts, axis=0),
    )


def _batch_by_size(tiles: list[_Tile], max_pairs: int) -> list[list[_Tile]]:
    batches: list[list[_Tile]] = []
    queries = keys = pairs = 0
    for tile in sorted(tiles, key=lambda tile: (len(tile.rows).bit_length(), len(tile.slots))):
        queries, keys, pairs = max(queries, len(tile.rows)), max(keys, len(tile.slots)), pairs + tile.related.size
        if batches and (len(batches[-1]) + 1) * queries * keys <= min(max_pairs, 1.3 * pairs + _FREE_PADDING):
            batches[-1].append(tile)
        else:
            batches.append([tile])
            (queries, keys), pairs = tile.related.shape, tile.related.size
    return batches


def _pad(tiles: list[_Tile], device: torch.device, *, bucketed: bool) -> TileBatch:
    count, queries, keys = len(tiles), max(len(tile.rows) for tile in tiles), max(len(tile.slots) for tile in tiles)
    if bucketed:
        count, queries, keys = _bucket(count, 2), _bucket(queries, 8), _bucket(keys, 128)
    keys = -(-keys // _KEY_ROUNDING) * _KEY_ROUNDING
    rows, query_positions = np.zeros((2, count, queries), np.int64)
    slots, key_positions = np.zeros((2, count, keys), np.int64)
    slots[:] = tiles[0].slots[0]  # padding must point at numbers: a mask does not hide NaN
    related = np.zeros((count, queries, keys), np.bool_)
    related[:, :, 0] = True  # a padding query that sees nothing can make a fused kernel's gradient NaN
    for index, tile in enumerate(tiles):
        height, width = tile.related.shape
        rows[index, :height], query_positions[index, :height] = tile.rows, tile.query_positions
        slots[index, :width], key_positions[index, :width] = tile.slots, tile.key_positions
        related[index, :height, :width] = tile.related
    arrays = (rows, slots, query_positions, key_positions, related)
    return TileBatch(*(torch.from_numpy(array).to(device) for array in arrays))
