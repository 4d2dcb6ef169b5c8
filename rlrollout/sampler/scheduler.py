"""Decides which tokens each decode step computes. No tensors here."""

from collections import deque
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter

import numpy as np

from rlrollout.errors import RunError
from rlrollout.model.prefix_tree import Node, Span, cut
from rlrollout.sampler.prefix_cache import PrefixCache
from rlrollout.types import Completion, Request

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
        self, sequences: list[Sequence], tokens: list[list[int]], logprobs: list[list[float]], version: int
    ) -> list[Sequence]:
        """Appends its tokens to each sequence, as far as a stop token, and returns those that ended."""
        ended = []
        for sequence, own_tokens, own_logprobs in zip(sequences, tokens, logprobs, strict=True):
            completion = sequence.completion
            for token, logprob in zip(own_tokens, own_logprobs, strict=True):
                completion.ids.append(token)
                completion.logprobs.append(logprob)
                completion.versions.append(version)
                if token in self._stop_ids or len(completion.ids) == sequence.request.max_new_tokens:
                    completion.truncated = token not in self._stop_ids
                    ended.append(sequence)
                    break
                sequence.leaf.tokens.append(token)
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
