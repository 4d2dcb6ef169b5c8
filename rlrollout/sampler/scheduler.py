"""Decides which tokens each decode step computes. No tensors here."""

from collections import deque
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from rlrollout.errors import RunError
from rlrollout.model.prefix_tree import Node, Span, cut
from rlrollout.sampler.prefix_cache import PrefixCache
from rlrollout.types import MOST_ALTERNATIVES, Completion, Request

_SEQUENCES_PER_TILE = 8


@dataclass(eq=False)
class Sequence:
    request: Request
    completion: Completion = field(default_factory=Completion)
    leaf: Node = field(default_factory=Node)
    family: int = 0  # running sequences with the same one have most of their context in common
    cancelled: bool = False

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.request.seed)

    def extend(self, tokens: list[int], figures: NDArray[np.float32], version: int) -> None:
        """`figures` are as `draw` gives them."""
        completion = self.completion
        self.leaf.tokens += tokens
        completion.ids += tokens
        completion.logprobs += figures[:, 0].tolist()
        completion.versions += [version] * len(tokens)
        if serving := self.request.serving:
            completion.policy_logprobs += figures[:, min(1, figures.shape[1] - 1)].tolist()
            for row in figures[:, 2:].tolist() if serving.alternatives else ():
                ids = map(int, row[MOST_ALTERNATIVES:])
                completion.alternatives.append(list(zip(ids, row[: serving.alternatives], strict=False)))


def _trunk(leaf: Node) -> Node:
    """The node at the middle of its prompt."""
    return next(node for node in leaf.path() if node.end > leaf.start // 2)


def decode_tiles(sequences: list[Sequence]) -> list[list[Span]]:
    """Each one's newest token, in order. Neighbours of one family read its keys once."""
    families = (family for _, family in groupby(sequences, attrgetter("family")))
    newest = ([Span(s.leaf, len(s.leaf.tokens) - 1, len(s.leaf.tokens)) for s in family] for family in families)
    return [tile for spans in newest for tile in cut(spans, _SEQUENCES_PER_TILE)]


class Scheduler:
    def __init__(self, cache: PrefixCache, max_batch: int, stop_ids: frozenset[int]) -> None:
        self.cache, self._max_batch, self._stop_ids = cache, max_batch, stop_ids
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    def admit(self) -> list[Span]:
        """Starts waiting sequences in order while they fit, and returns the prompt tokens that nobody has computed."""
        self._remove([sequence for sequence in self.running if sequence.cancelled])
        already_running = len(self.running)
        while self.waiting and len(self.running) < self._max_batch:
            sequence = self.waiting[0]
            if not sequence.cancelled:
                request = sequence.request
                leaf = self.cache.acquire(request.prompt_ids, request.max_new_tokens, request.conversation)
                if leaf is None:
                    self._require_progress(sequence.request)
                    break
                sequence.leaf = leaf
                self.running.append(sequence)
            self.waiting.popleft()
        spans = []
        for sequence in self.running[already_running:]:
            for node in sequence.leaf.path():
                if not node.computed:
                    node.computed = True
                    spans.append(Span(node, 0, len(node.tokens)))
        if len(self.running) > already_running:
            self._sort_into_families()
        return spans

    def record(
        self, sequences: list[Sequence], tokens: list[list[int]], figures: NDArray[np.float32], version: int
    ) -> list[Sequence]:
        """Appends its tokens to each sequence, as far as a stop token, and returns those that ended."""
        ended = []
        for sequence, drawn, own_figures in zip(sequences, tokens, figures, strict=True):
            stopped = not self._stop_ids.isdisjoint(drawn)
            if stopped:
                drawn = drawn[: 1 + min(map(drawn.index, self._stop_ids.intersection(drawn)))]
            sequence.extend(drawn, own_figures[: len(drawn)], version)
            if stopped or len(sequence.completion.ids) == sequence.request.max_new_tokens:
                sequence.completion.truncated = not stopped
                sequence.leaf.tokens.pop()  # it is never fed back
                ended.append(sequence)
        self._remove(ended)
        return ended

    def _sort_into_families(self) -> None:
        families: dict[Node, int] = {}
        for sequence in self.running:
            sequence.family = families.setdefault(_trunk(sequence.leaf), len(families))
        self.running.sort(key=attrgetter("family"))

    def _remove(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.running.remove(sequence)
            if sequence.request.conversation is None or sequence.cancelled:
                self.cache.release(sequence.leaf)
            else:
                self.cache.hold(sequence.leaf, sequence.request.conversation)

    def _require_progress(self, request: Request) -> None:
        if not self.running:
            raise RunError(
                f"A prompt of {len(request.prompt_ids)} tokens and a reply of {request.max_new_tokens} do not fit a "
                f"cache of {self.cache.capacity}. Raise sampler.cache_tokens or lower rollout.max_new_tokens."
            )
