"""The sampler's attention on a CPU, a query and a key at a time, with no gathered copy of the cache."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlrollout.model import avx2
from rlrollout.model.prefix_tree import Indices, Span
from rlrollout.model.source import head_width

# The softmax is as wide as the longest context, for all tokens.
_MOST_PADDING, _MOST_PAIRS = 8, 1 << 21


def serves(module: Any, spans: list[Span]) -> bool:
    weight = module.get_input_embeddings().weight
    if not (weight.is_cpu and avx2.serves(weight.dtype, head_width(module.config))):
        return False
    lengths = _positions(spans) + 1
    return len(lengths) * int(lengths.max()) <= min(_MOST_PAIRS, _MOST_PADDING * int(lengths.sum()))


def _positions(spans: list[Span]) -> Indices:
    return np.array([place for node, first, last in spans for place in range(node.start + first, node.start + last)])


class _Pairs(NamedTuple):
    paths: Tensor  # [tokens, longest]: the slots that each sees, in the order of their tokens
    lengths: Tensor
    scores: Tensor  # [tokens, heads, longest], minus infinity beyond each length


class PairLayout:
    def __init__(self, spans: list[Span]) -> None:
        paths = [np.concatenate([node.slots[: len(node.tokens)] for node in span.node.path()]) for span in spans]
        self._joined = torch.from_numpy(np.concatenate(paths))
        starts = np.cumsum([0, *map(len, paths[:-1])]).repeat([last - first for _, first, last in spans])
        self._starts, self.positions = torch.from_numpy(starts), torch.from_numpy(_positions(spans))
        self.tokens = torch.tensor([token for node, first, last in spans for token in node.tokens[first:last]])
        self.slots = self._joined[self._starts + self.positions]
        self._plans: dict[tuple[int, int, int | None], _Pairs] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, softcap: float | None
    ) -> Tensor:
        """`query` is [tokens, heads, width], and the others are the whole cache: [slots, key heads, width]."""
        from rlrollout.model.avx2.attention import weighted_values, write_scores

        assert query.dtype == key.dtype == value.dtype == torch.float32 and len(query) == len(self.tokens)
        assert key.is_contiguous() and value.is_contiguous() and key.shape == (*value.shape[:2], query.shape[2])
        if (shape := (query.shape[1], len(key), window)) not in self._plans:
            self._plans[shape] = self._plan(*shape)
        paths, lengths, scores = self._plans[shape]
        write_scores((query * scale).contiguous(), key, paths, lengths, scores)
        if softcap is not None:
            scores = torch.where(scores.isneginf(), scores, torch.tanh(scores / softcap) * softcap)
        return weighted_values(scores.softmax(-1), value, paths, lengths)[None]

    def _plan(self, heads: int, slots: int, window: int | None) -> _Pairs:
        lengths = (self.positions + 1).clamp_(max=window) if window else self.positions + 1
        last = (self._starts + self.positions)[:, None]
        paths = self._joined[(last + 1 - lengths[:, None] + torch.arange(int(lengths.max()))).minimum(last)]
        assert paths.max() < slots
        return _Pairs(paths, lengths, torch.full((len(paths), heads, paths.shape[1]), -torch.inf))
