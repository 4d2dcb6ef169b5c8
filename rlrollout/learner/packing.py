"""Packs episodes into prefix trees under a token budget."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from rlrollout.learner.stems import Stem
from rlrollout.model.logprobs import likeliest_tokens
from rlrollout.model.network import Network
from rlrollout.model.prefix_tree import Node, common_length
from rlrollout.types import Episode


@dataclass
class Sample:
    tokens: list[int]
    positions: list[int]  # of the sampled tokens, the only ones that carry loss
    logprobs: list[float]

    @classmethod
    def of(cls, episode: Episode, *, for_teacher: bool = False) -> Self:
        sample = cls([], [], [])
        for turn in episode.turns:
            sample.tokens += (for_teacher and turn.teacher_prompt_ids) or turn.prompt_ids
            sample.positions += range(len(sample.tokens), len(sample.tokens) + len(turn.completion_ids))
            sample.tokens += turn.completion_ids
            sample.logprobs += turn.logprobs
        return sample

    @property
    def inputs(self) -> list[int]:
        return self.tokens[: self.positions[-1]]


def split_by_budget(samples: list[Sample], budget: int) -> list[list[int]]:
    """Indices of the samples of each micro-batch. A sample is never cut.

    A pass may exceed a long first sample by up to half the budget, or each member of its group would take a pass.
    """
    order = sorted(range(len(samples)), key=lambda index: samples[index].tokens)
    inputs = [samples[index].inputs for index in order]
    # In sorted order, a sequence shares the most with the one before it.
    added = [len(inputs[0]), *(len(after) - common_length(before, after) for before, after in pairwise(inputs))]
    least = sum(added) / math.ceil(sum(added) / budget)

    def split(share: float) -> list[list[int]]:
        parts: list[list[int]] = []
        size, limit = 0, 0.0
        for index, tokens, new in zip(order, inputs, added, strict=True):
            if parts and size + new <= limit:
                parts[-1].append(index)
                size += new
            else:
                parts.append([index])
                size = len(tokens)
                limit = max(share, size + min(size, budget) // 2)
        return parts

    # The largest pass sets the peak of memory, so they are made as even as their number allows.
    shares, fewest = range(int(least), budget + 1), len(split(budget))
    return split(shares[bisect_left(shares, True, key=lambda share: len(split(share)) <= fewest)])


def shared_start(samples: list[Sample]) -> list[int]:
    """What all begin with, short of any token whose output carries loss."""
    prompts = [sample.tokens[: sample.positions[0] - 1] for sample in samples]
    return prompts[0][: common_length(min(prompts), max(prompts))]


def computed_tokens(trees: list["PackedTree"]) -> int:
    stems = [tree.stem for tree in trees if tree.stem]
    repeated = sum(len(stem.tokens) for stem in stems) - sum(len(stem.tokens) for stem in set(stems))
    return sum(tree.size for tree in trees) - repeated


class PackedTree:
    def __init__(self, samples: list[Sample], network: Network, stem: Stem | None = None) -> None:
        """`size` counts the stem's tokens too."""
        root = Node()
        ends = [root.match(sample.inputs).extend(sample.inputs) for sample in samples]
        self.stem, before = stem, root.match(stem.tokens) if stem else root
        nodes, self.size = list(root.descendants()), 0
        for node in nodes:
            node.slots = np.arange(self.size, self.size + len(node.tokens))
            self.size += len(node.tokens)
        self._layout = network.lay_out_nodes(list(before.descendants()))

        predictions = []  # the row whose output predicts a sampled token, and in the low 32 bits that token
        for sample, end in zip(samples, ends, strict=True):
            rows, positions = np.concatenate([node.slots for node in end.path()]), np.array(sample.positions)
            predictions.append((rows[positions - 1] - before.end) << 32 | np.array(sample.tokens)[positions])
        distinct, repeats = np.unique(np.concatenate(predictions), return_inverse=True)
        self._rows, self._targets = torch.from_numpy(np.stack(np.divmod(distinct, 1 << 32))).to(network.device)
        self._repeats = torch.from_numpy(repeats).to(network.device)

    def logprobs(self, network: Network, temperature: float) -> Tensor:
        """Of every sampled token, in the order of the samples."""
        return network.logprobs(self._hidden(network), self._targets, temperature).index_select(0, self._repeats)

    def logprobs_beside(self, others: Tensor, network: Network, temperature: float) -> tuple[Tensor, Tensor]:
        """As `logprobs`, and those of a row of `others` in each sampled token's place."""
        hidden = self._hidden(network).index_select(0, self._repeats)
        targets = torch.cat([self._targets[self._repeats, None], others], 1)
        both = network.logprobs(hidden, targets, temperature)
        return both[:, 0], both[:, 1:]

    def likeliest(self, count: int, vocabulary: int, network: Network, temperature: float) -> tuple[Tensor, Tensor]:
        """In each sampled token's place: the likeliest of the first `vocabulary` tokens, and their log-probs."""
        hidden = self._hidden(network)
        tokens = likeliest_tokens(hidden, network.head.weight[:vocabulary], count, network.product)
        return tokens[self._repeats], network.logprobs(hidden, tokens, temperature)[self._repeats]

    def _hidden(self, network: Network) -> Tensor:
        store = self.stem.store(network) if self.stem else None
        return network.hidden_states(self._layout, store).index_select(0, self._rows)
