"""Finds answers among replies' token ids, for a whole batch in a few tensor operations."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from rlrollout.envs.rewards.text import alternatives, as_text

_OTHER, _LETTER, _DIGIT, _SEPARATOR, _MINUS = range(5)
_NO_TOKEN = -1  # indexes the last entry of the tables, which stands for no text


def _kind(character: str) -> int:
    if character.isdigit():
        return _DIGIT
    if character.lower() != character.upper():  # scripts without case do not mark where words end
        return _LETTER
    return {".": _SEPARATOR, ",": _SEPARATOR, "-": _MINUS}.get(character, _OTHER)


class TokenMatch:
    """1 where the answer's tokens occur as a whole word or number: 12 is not in 120, 12.5 or -12."""

    def __init__(self, tokenizer: Any, stop_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_ids = torch.tensor(sorted(stop_ids), dtype=torch.long)
        # Decoded after another token, since some tokenizers drop a text's leading space.
        anchor = self._encode("a")
        offset = len(tokenizer.decode(anchor))
        pairs = [[*anchor, token] for token in range(len(tokenizer))]
        texts = [text[offset:] for text in tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)] + [""]
        self._first = torch.tensor([_kind(text[:1]) for text in texts])
        self._last = torch.tensor([_kind(text[-1:]) for text in texts])
        self._alone = torch.tensor([len(text) == 1 for text in texts])

    def __call__(self, completion_ids: list[list[int]], answer: list[Any], **_: Any) -> list[float | None]:
        spellings = {text: self._spellings(text) for text in {as_text(a) for row in answer for a in alternatives(row)}}
        wanted = [
            (row, ids) for row, each in enumerate(answer) for a in alternatives(each) for ids in spellings[as_text(a)]
        ]
        if not wanted:
            return [None] * len(answer)
        rows = torch.tensor([row for row, _ in wanted])
        found = self._find(_stack(completion_ids)[rows], _stack([list(ids) for _, ids in wanted]))
        scores = torch.full((len(answer),), -1.0).scatter_reduce(0, rows, found.float(), "amax")
        return [score if score >= 0 else None for score in scores.tolist()]

    def _find(self, replies: Tensor, answers: Tensor) -> Tensor:
        unread = (torch.isin(replies, self._stop_ids).cumsum(1) > 0) | (replies >= len(self._first) - 1)
        lengths, places = (answers != _NO_TOKEN).sum(1, keepdim=True), torch.arange(replies.shape[1] + 1)[None]
        padded = pad(replies.masked_fill(unread, _NO_TOKEN), (2, answers.shape[1] + 2), value=_NO_TOKEN)
        windows = padded[:, 2:].unfold(1, answers.shape[1], 1)[:, : places.shape[1]]
        matches = ((windows == answers[:, None]) | (answers[:, None] == _NO_TOKEN)).all(2)

        def neighbour(offset: Tensor | int) -> Tensor:
            return padded.gather(1, (places + 2 + offset).expand_as(matches))

        head, tail = self._first[answers[:, :1]], self._last[answers.gather(1, lengths - 1)]
        before, after = neighbour(-1), neighbour(lengths)
        joined_before = self._joined(head, self._last[before], self._alone[before], self._last[neighbour(-2)])
        joined_after = self._joined(tail, self._first[after], self._alone[after], self._first[neighbour(lengths + 1)])
        negated = (head == _DIGIT) & (self._last[before] == _MINUS)
        return (matches & ~(joined_before | joined_after | negated)).any(1)

    @staticmethod
    def _joined(edge: Tensor, next_to: Tensor, next_is_alone: Tensor, beyond: Tensor) -> Tensor:
        same_word = ((edge == _LETTER) | (edge == _DIGIT)) & ((next_to == _LETTER) | (next_to == _DIGIT))
        return same_word | ((edge == _DIGIT) & (next_to == _SEPARATOR) & next_is_alone & (beyond == _DIGIT))

    def _spellings(self, text: str) -> set[tuple[int, ...]]:
        """A text's tokens depend on whether a space comes before it."""
        spellings = [self._encode(text), self._encode(f" {text}")]
        line_break, on_new_line = self._encode("\n"), self._encode(f"\n{text}")
        if on_new_line[: len(line_break)] == line_break:
            spellings.append(on_new_line[len(line_break) :])
        return {tuple(ids) for ids in spellings if ids}

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False)
        return ids


def _stack(rows: list[list[int]]) -> Tensor:
    return pad_sequence(
        [torch.tensor(row, dtype=torch.long) for row in rows], batch_first=True, padding_value=_NO_TOKEN
    )
