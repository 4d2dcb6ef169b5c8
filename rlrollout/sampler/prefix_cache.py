"""Which cache slots hold which tokens. No tensors here."""

import numpy as np

from rlrollout.model.prefix_tree import Indices, Node


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.extent = 0  # slots from here up have never been used
        self._returned: list[int] = []
        self._root = Node()

    @property
    def free(self) -> int:
        return self.capacity - self.extent + len(self._returned)

    def acquire(self, prompt: list[int], max_new_tokens: int) -> Node | None:
        """A sequence's own leaf, with room for its whole reply, or None if there is no room now.

        The leaf starts with the prompt's last token, whose output the sequence needs; all before it is shared.
        """
        shared = prompt[:-1]
        known = self._root.match(shared)
        self._count_user(known, +1)
        needed = len(shared) - known.end + max_new_tokens
        if needed > self.free:
            self._drop_idle()
        if needed > self.free:
            self._count_user(known, -1)
            return None
        parent = known.extend(shared)
        if parent is not known:
            parent.slots, parent.users = self._take(len(parent.tokens)), 1
        return Node(parent, len(shared), prompt[-1:], self._take(max_new_tokens), users=1, computed=True)

    def release(self, leaf: Node) -> None:
        path = leaf.path()
        retired = path[0].parent is not self._root
        for node in path:
            node.users -= 1
            if node is leaf or (retired and not node.users):
                self._returned += node.slots.tolist()

    def retire(self) -> None:
        """No later sequence shares what is cached now. Running sequences keep theirs."""
        self._drop_idle()
        self._root = Node()

    def _count_user(self, node: Node, change: int) -> None:
        for ancestor in node.path():
            ancestor.users += change

    def _drop_idle(self) -> None:
        for node in [node for node in self._root.descendants() if not node.users]:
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
