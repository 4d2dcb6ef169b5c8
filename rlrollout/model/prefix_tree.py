"""Token sequences stored once per shared prefix. The sampler's cache and the learner's batches are both such trees."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


@dataclass(eq=False, slots=True)
class Node:
    """A stretch of tokens with no branch inside it. A root has none."""

    parent: "Node | None" = None
    start: int = 0  # the position of the first token in every sequence that passes through
    tokens: list[int] = field(default_factory=list)
    slots: Indices = field(default_factory=lambda: np.empty(0, np.int64))  # where each token's key and value lie
    children: dict[int, "Node"] = field(default_factory=dict)
    users: int = 0  # running sequences that pass through
    computed: bool = False
    transient: bool = False  # dropped as soon as it has no users

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def path(self) -> list["Node"]:
        """The nodes from below the root down to this one."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def descendants(self) -> Iterator["Node"]:
        """Depth first, each node before its children."""
        stack = list(reversed(self.children.values()))
        while stack:
            node = stack.pop()
            yield node
            stack.extend(reversed(node.children.values()))

    def match(self, tokens: list[int]) -> "Node":
        """The node that ends where `tokens` leave this tree, split off from a longer one if need be."""
        node = self
        while node.end < len(tokens) and (child := node.children.get(tokens[node.end])):
            shared = common_length(child.tokens, tokens[child.start : child.end])
            node = child if shared == len(child.tokens) else child._split(shared)
        return node

    def extend(self, tokens: list[int]) -> "Node":
        """A new child with the rest of `tokens`, or this node if there is no rest."""
        if self.end == len(tokens):
            return self
        child = self.children[tokens[self.end]] = Node(self, self.end, tokens[self.end :], transient=self.transient)
        return child

    def _split(self, length: int) -> "Node":
        # This object stays the lower half, so that whoever holds it still holds the same end.
        assert self.parent is not None
        upper = Node(self.parent, self.start, self.tokens[:length], self.slots[:length])
        upper.users, upper.computed, upper.transient = self.users, self.computed, self.transient
        self.parent.children[self.tokens[0]] = upper
        self.parent, self.start = upper, upper.end
        self.tokens, self.slots = self.tokens[length:], self.slots[length:]
        upper.children[self.tokens[0]] = self
        return upper


class Span(NamedTuple):
    """The tokens `first` up to `last` of a node."""

    node: Node
    first: int
    last: int


def common_length(left: list[int], right: list[int]) -> int:
    if left == right:
        return len(left)
    differences = (index for index, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(differences, min(len(left), len(right)))


def cut(spans: list[Span], size: int) -> list[list[Span]]:
    """The same tokens in the same order, in pieces of `size` and a remainder."""
    pieces: list[list[Span]] = []
    room = 0
    for node, first, last in spans:
        while first < last:
            if not room:
                pieces.append([])
                room = size
            taken = min(room, last - first)
            pieces[-1].append(Span(node, first, first + taken))
            first, room = first + taken, room - taken
    return pieces
