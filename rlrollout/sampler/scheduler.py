"""Decides which tokens each decode step computes. No tensors here."""

from collections import deque
from dataclasses import dataclass, field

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
    cancelled: bool = False

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.request.seed)


def _trunk(leaf: Node) -> Node:
    """The node at the middle of its prompt. Sequences with the same one have much in common."""
    return next(node for node in leaf.path() if node.end > leaf.start // 2)


class Scheduler:
    def __init__(self, cache: PrefixCache, max_batch: int, stop_ids: frozenset[int]) -> None:
        self.cache, self._max_batch, self._stop_ids = cache, max_batch, stop_ids
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._families: list[list[Sequence]] | None = None  # of `running`, until it changes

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
                self._families = None
            self.waiting.popleft()
        spans = []
        for sequence in self.running[already_running:]:
            for node in sequence.leaf.path():
                if not node.computed:
                    node.computed = True
                    spans.append(Span(node, 0, len(node.tokens)))
        return spans

    def decode_tiles(self) -> list[list[Span]]:
        """Each running sequence's newest token. Those that share most of their context read its keys once."""
        if self._families is None:
            families: dict[Node, list[Sequence]] = {}
            for sequence in self.running:
                families.setdefault(_trunk(sequence.leaf), []).append(sequence)
            self._families = list(families.values())
            self.running = [sequence for family in self._families for sequence in family]
        newest = ([Span(s.leaf, len(s.leaf.tokens) - 1, len(s.leaf.tokens)) for s in each] for each in self._families)
        return [tile for spans in newest for tile in cut(spans, _SEQUENCES_PER_TILE)]

    def record(self, tokens: list[list[int]], logprobs: list[list[float]], version: int) -> list[Sequence]:
        """Appends its tokens to each running sequence, as far as a stop token, and returns those that ended."""
        ended = []
        for sequence, own_tokens, own_logprobs in zip(self.running, tokens, logprobs, strict=True):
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

    def _remove(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.running.remove(sequence)
            self._families = None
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
