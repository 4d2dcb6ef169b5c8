"""Which cache slots hold which tokens. No tensors here."""

from collections.abc import Hashable

import numpy as np

from rlrollout.model.prefix_tree import Indices, Node

_FIRST_SOFT_LIMIT = 16384


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.extent = 0  # slots from here up have never been used
        self._soft_limit = _FIRST_SOFT_LIMIT  # idle prefixes go before the memory grows past this
        self._returned: list[int] = []
        self._root = Node()
        self._held: dict[Hashable, Node] = {}  # where each conversation stands between its turns, oldest first

    @property
    def free(self) -> int:
        return self.capacity - self.extent + len(self._returned)

    def acquire(self, prompt: list[int], max_new_tokens: int, conversation: Hashable = None) -> Node | None:
        """A sequence's own leaf, with room for its whole reply, or None if there is no room now.

        The leaf starts with the prompt's last token, whose output the sequence needs; all before it is shared. A
        conversation goes on in the tree where it began, even if that has been retired since.
        """
        shared, held = prompt[:-1], self._held.get(conversation)
        if held and any(node.tokens != shared[node.start : node.end] for node in held.path()):
            held = None
        known = (held or self._root).match(shared)
        self._count_user(known, +1)
        if not self._make_room(len(shared) - known.end + max_new_tokens, conversation):
            self._leave(known)
            return None
        self.end(conversation)
        parent = known.extend(shared)
        if parent is not known:
            parent.slots, parent.users = self._take(len(parent.tokens)), 1
            parent.transient |= held is not None
        return Node(parent, len(shared), prompt[-1:], self._take(max_new_tokens), users=1, computed=True)

    def release(self, leaf: Node) -> None:
        assert leaf.parent
        self._returned += leaf.slots.tolist()
        self._leave(leaf.parent)

    def hold(self, leaf: Node, conversation: Hashable) -> None:
        """Instead of `release`: the reply joins the tree, where equal replies share what follows them."""
        assert leaf.parent
        tokens = [0] * leaf.start + leaf.tokens  # only those from the leaf on are compared
        known = leaf.parent.match(tokens)
        end = known.extend(tokens)
        kept = slice(known.end - leaf.start, len(leaf.tokens))
        if end is not known:
            end.slots, end.computed, end.transient = leaf.slots[kept], True, True
        self._count_user(end, +1)
        self.end(conversation)
        self._held[conversation] = end
        leaf.slots = np.delete(leaf.slots, kept)
        self.release(leaf)

    def end(self, conversation: Hashable) -> None:
        if held := self._held.pop(conversation, None):
            self._leave(held)

    def retire(self) -> None:
        """No later sequence shares what is cached now. Running sequences keep theirs."""
        self._drop_idle()
        self._root = Node()

    def _count_user(self, node: Node, change: int) -> None:
        for ancestor in node.path():
            ancestor.users += change

    def _leave(self, end: Node) -> None:
        path = end.path()
        for node in path:
            node.users -= 1
            if not node.users and (node.transient or path[0].parent is not self._root):
                self._drop(node)

    def _make_room(self, needed: int, conversation: Hashable) -> bool:
        if needed > self.free or self.capacity - self.free + needed > self._soft_limit:
            self._drop_idle()
            self._soft_limit = max(self._soft_limit, 2 * (self.capacity - self.free + needed))
        # A conversation that loses its place is computed again on its next turn.
        while needed > self.free and (others := [key for key in self._held if key != conversation]):
            self.end(others[0])
            self._drop_idle()
        return needed <= self.free

    def _drop_idle(self) -> None:
        for node in [node for node in self._root.descendants() if not node.users]:
            self._drop(node)

    def _drop(self, node: Node) -> None:
        assert node.parent is not None
        del node.parent.children[node.tokens[0]]
        self._returned += node.slots.tolist()

    def _take(self, count: int) -> Indices:
        kept = max(0, len(self._returned) - count)
        slots = self._returned[kept:]
        del self._returned[kept:]
        fresh = count - len(slots)
        slots += range(self.extent, self.extent + fresh)
        self.extent += fresh
        return np.array(slots, np.int64)
