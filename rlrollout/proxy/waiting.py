"""Turns that someone may still say something about, within limits of number, size and age."""

import time

from rlrollout.proxy.conversations import Exchange

_MOST_TOKENS = 8_000_000  # about 400 MB


def _size(exchange: Exchange) -> int:
    turn = exchange.group.episodes[0].turns[0]
    return len(turn.prompt_ids) + len(turn.completion_ids)


class Waiting:
    def __init__(self, most: int, seconds: float) -> None:
        self.by_id: dict[str, Exchange] = {}  # oldest first
        self._most, self._seconds, self._tokens = most, seconds, 0

    def add(self, exchange: Exchange) -> None:
        self.by_id[exchange.id] = exchange
        self._tokens += _size(exchange)

    def remove(self, name: str) -> Exchange | None:
        if exchange := self.by_id.pop(name, None):
            self._tokens -= _size(exchange)
        return exchange

    def remove_overdue(self) -> list[Exchange]:
        removed = []
        while oldest := next(iter(self.by_id.values()), None):
            crowded = len(self.by_id) > self._most or self._tokens > _MOST_TOKENS
            if not crowded and time.monotonic() - oldest.served < self._seconds:
                break
            self.remove(oldest.id)
            removed.append(oldest)
        return removed
