"""Sequences whose whole context is equal share one row of a decode step. Each still draws its own token."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from rlrollout.sampler.scheduler import Sequence

# Members come back from their environments a few steps apart. One that is ahead by no more than this waits for the
# others, which delays no group: it ends with its last member.
_LONGEST_LEAD = 4


@dataclass
class SharedStep:
    sequences: list[Sequence] = field(default_factory=list)  # all that get a token
    rows: list[int] = field(default_factory=list)  # for each of them, which of `computed` it follows
    computed: list[Sequence] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # cache slots: a computed one, and a twin's


def share_rows(running: list[Sequence]) -> SharedStep:
    contexts = [(sequence.leaf.parent, *sequence.leaf.tokens) for sequence in running]
    present, step = set(contexts), SharedStep()
    rows: dict[Hashable, int] = {}
    for sequence, context in zip(running, contexts, strict=True):
        lead = len(sequence.completion.ids)
        may_wait = sequence.request.conversation is not None and lead <= _LONGEST_LEAD
        if may_wait and any(context[:-back] in present for back in range(1, lead + 1)):
            continue
        row = rows.setdefault((context, *sequence.completion.versions[:1]), len(step.computed))
        if row == len(step.computed):
            step.computed.append(sequence)
        else:
            step.copies.append((step.computed[row].leaf.slots[lead], sequence.leaf.slots[lead]))
        step.sequences.append(sequence)
        step.rows.append(row)
    return step
