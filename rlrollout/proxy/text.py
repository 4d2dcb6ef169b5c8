"""A reply's text as its tokens arrive, and how much of it may be shown so far."""

from collections.abc import Callable, Iterable

_OPEN, _CLOSE = "<think>", "</think>"
_CALL_TAGS = ("<tool_call>", "<function=")
_CALL_STARTS = (*_CALL_TAGS, '[{"name"', '{"name"', '{"arguments"')


def _first(text: str, markers: Iterable[str], start: int = 0) -> int | None:
    return min((place for marker in markers if (place := text.find(marker, start)) >= 0), default=None)


def _without_unfinished(text: str, markers: Iterable[str]) -> str:
    """Leaves out an ending that could still grow into a marker."""
    begun = (size for marker in markers for size in range(1, len(marker)) if text.endswith(marker[:size]))
    return text[: len(text) - max(begun, default=0)]


def split_reasoning(text: str, begun: bool = False) -> tuple[str, str]:
    """The reasoning and the answer. `begun`: the prompt has opened the reasoning."""
    if not begun and not text.lstrip().startswith(_OPEN):
        return "", text
    reasoning, _, answer = text.lstrip().removeprefix(_OPEN).partition(_CLOSE)
    return reasoning, answer.lstrip()


def has_tagged_call(answer: str) -> bool:
    return _first(answer, _CALL_TAGS) is not None


def before_calls(answer: str) -> str:
    return answer[: _first(answer, _CALL_TAGS if has_tagged_call(answer) else _CALL_STARTS)]


class GrowingText:
    def __init__(self, decode: Callable[[list[int]], str], stops: list[str], prompt_ending: str) -> None:
        self.text, self.stopped = "", False
        self._decode, self._stops = decode, [stop for stop in stops if stop]
        self._reasoning_begun = prompt_ending.rstrip().endswith(_OPEN)
        self._context: list[int] = []  # a token's text can depend on the one before
        self._unread: list[int] = []

    def add(self, tokens: list[int], *, last: bool = False) -> None:
        self._unread += tokens
        known, whole = self._decode(self._context), self._decode(self._context + self._unread)
        if whole.endswith("\ufffd") and not last:  # half a character
            return
        searched = len(self.text) - max(map(len, self._stops), default=0)
        self.text += whole[len(known) :]
        if len(whole) > len(known):
            self._context = self._unread
        self._unread = []
        if (end := _first(self.text, self._stops, max(0, searched))) is not None:
            self.text, self.stopped = self.text[:end], True

    def parts(self) -> tuple[str, str]:
        return split_reasoning(self.text, self._reasoning_begun)

    def settled_parts(self, may_call: bool) -> tuple[str, str]:
        """As much of `parts` as no later token can take back."""
        text = _without_unfinished(_without_unfinished(self.text, self._stops), [_OPEN, _CLOSE])
        reasoning, answer = split_reasoning(text, self._reasoning_begun)
        if may_call:
            answer = _without_unfinished(answer[: _first(answer, _CALL_STARTS)], _CALL_STARTS)
        return reasoning, answer if answer.strip() else ""
