"""Several decode steps of the same sequences, with every input on the device, so that none waits for the host."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rlrollout.model.layout import Layout
from rlrollout.sampler.drawing import Draws
from rlrollout.sampler.scheduler import Sequence, decode_tiles

# A new request waits for the burst's end, and a reply that stops inside it wastes the rest. So bursts start short,
# and grow with the youngest reply.
FIRST_STEPS, MOST_STEPS = 8, 32

NextTokens = Callable[[Layout, Draws], tuple[Tensor, Tensor]]


class Burst:
    def __init__(self, sequences: list[Sequence], device: torch.device, spare_slot: int) -> None:
        wanted = max(FIRST_STEPS, min(len(s.completion.ids) for s in sequences) // 2)
        self.steps = min(wanted, MOST_STEPS, *(s.request.max_new_tokens - len(s.completion.ids) for s in sequences))
        self._layout = Layout(decode_tiles(sequences), device, spare_slot=spare_slot, ahead=self.steps - 1)
        rows, unused_steps = len(self._layout.tokens), MOST_STEPS - self.steps
        slots = np.full((MOST_STEPS, rows), spare_slot)
        for row, sequence in enumerate(sequences):
            slots[: self.steps, row] = sequence.leaf.slots[len(sequence.completion.ids) :][: self.steps]
        self._slots = torch.from_numpy(slots).to(device)
        draws = Draws.of(sequences, device, self.steps, padding=rows - len(sequences))
        self._draws = draws._replace(shares=torch.nn.functional.pad(draws.shares, (0, 0, 0, unused_steps)))
        self._tokens = self._layout.tokens.repeat(1 + MOST_STEPS, 1)  # each step reads a row and writes the next
        self._figures = torch.zeros(MOST_STEPS, rows, draws.figures_per_token, device=device)
        self._step = torch.zeros(1, dtype=torch.long, device=device)

    @property
    def shape(self) -> Hashable:
        return self._draws.kinds, tuple(tensor.shape for tensor in self._inputs())

    def become(self, other: "Burst") -> None:
        """Takes on a burst of the same shape, in this one's memory."""
        self.steps = other.steps
        torch._foreach_copy_(self._inputs(), other._inputs())

    def advance(self, next_tokens: NextTokens) -> None:
        """One step. It only launches kernels, so it can be recorded."""
        step, layout = self._step, copy.copy(self._layout)
        layout.tokens, layout.slots = self._tokens.index_select(0, step)[0], self._slots.index_select(0, step)[0]
        layout.positions, layout.derived = layout.positions + step, {}
        layout.batches = [replace(batch, query_positions=batch.query_positions + step) for batch in layout.batches]
        tokens, figures = next_tokens(layout, self._draws._replace(shares=self._draws.shares.index_select(0, step)))
        self._figures.index_copy_(0, step, figures[None])
        self._tokens.index_copy_(0, step.add_(1), tokens[None])

    def rewind(self) -> Tensor:
        """Goes back to the first step, and takes away the figures that it gave."""
        first = self._figures[0].clone()
        self._figures.zero_()
        self._step.zero_()
        return first

    def results(self) -> tuple[Tensor, Tensor]:
        """Tokens and their figures, [steps, rows]."""
        return self._tokens[1 : 1 + self.steps], self._figures[: self.steps]

    def _inputs(self) -> list[Tensor]:
        draws = self._draws
        return [*self._layout.tensors(), self._slots, draws.shares, draws.settings, self._tokens, self._step]
