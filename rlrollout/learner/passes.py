"""A batch as passes that fit the memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby

import torch

from rlrollout.learner.memory import MemoryPlan
from rlrollout.learner.optimizer import MasterOptimizer
from rlrollout.learner.packing import PackedTree, Sample, shared_start
from rlrollout.learner.stems import Stem, choose_stems
from rlrollout.learner.team import Team
from rlrollout.model.network import Network

_PASSES_IN_A_BUDGET = 12  # a further pass costs about as much as this part of a full one


class Passes:
    def __init__(
        self, network: Network, optimizer: MasterOptimizer, memory: MemoryPlan, team: Team, sharded: bool
    ) -> None:
        self._network, self._optimizer, self._memory, self._team = network, optimizer, memory, team
        self._sharded, self._largest, self._held_a_stem = sharded, 0, False

    def pack(self, samples: list[Sample]) -> list[tuple[list[int], PackedTree]]:
        """This learner's passes, with the indices of their samples. A spare one has none, and repeats the first."""
        shares = self._team.passes(samples, self._memory.budget)
        parts = [[samples[index] for index in share or [0]] for share in shares]
        longest = 0 if self._sharded else self._memory.longest_stem  # sharded learners must all take as many passes
        starts = [shared_start(part)[: longest if share else 0] for share, part in zip(shares, parts, strict=True)]
        trees: list[PackedTree] = []
        for count, length in choose_stems(starts, self._memory.budget // _PASSES_IN_A_BUDGET):
            first = len(trees)
            stem = Stem(starts[first][:length], self._network) if length else None
            trees += [PackedTree(part, self._network, stem) for part in parts[first : first + count]]
        return list(zip(shares, trees, strict=True))

    def run[Result](self, trees: list[PackedTree], add_gradient: Callable[[int], Result]) -> list[Result]:
        """Calls `add_gradient` with each tree's index.

        Its graph must end with the call. Kept into the next pass, the nodes would split up the freed memory.
        """
        results = []
        for stem, run in groupby(range(len(trees)), lambda index: trees[index].stem):
            indices = list(run)
            with self._holding(stem, max(trees[index].size for index in indices)):
                for index in indices:
                    with self._of_size(trees[index].size):
                        results.append(add_gradient(index))
        return results

    def within_memory[Result](self, gather_gradient: Callable[[], Result], samples: list[Sample]) -> Result:
        """Starts again with smaller passes whenever memory runs out. One of a team cannot, as the others go on."""
        if self._team.size > 1:
            return gather_gradient()
        longest = max(len(sample.inputs) for sample in samples)
        while True:
            self._largest, self._held_a_stem = 0, False
            with suppress(torch.OutOfMemoryError):
                return gather_gradient()
            self._optimizer.begin()
            self._memory.shrink(self._largest, longest, self._held_a_stem)

    @contextmanager
    def _holding(self, stem: Stem | None, size: int) -> Iterator[None]:
        """`size` is that of the largest pass, which the stem is a part of."""
        if stem is None:
            yield
            return
        self._held_a_stem = True
        try:
            with self._of_size(size):
                stem.hold(self._network)
            yield
            self._optimizer.backward(stem.handed_back())
        finally:
            stem.release()

    @contextmanager
    def _of_size(self, tokens: int) -> Iterator[None]:
        self._network.recompute_layers(self._memory.recomputes(tokens))
        self._largest = max(self._largest, tokens)
        try:
            yield
        finally:
            self._network.recompute_layers(False)
