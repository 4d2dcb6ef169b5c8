"""Attention's two products for single queries, on keys and values where they lie in the cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import Tensor

from rlrollout.model.avx2 import LANES
from rlrollout.model.avx2.kernel import INTEGER, VECTOR, Kernel

_SLOTS_AHEAD, _NUMBERS_IN_A_LINE = 8, 16


def write_scores(query: Tensor, key: Tensor, paths: Tensor, lengths: Tensor, scores: Tensor) -> None:
    """scores[token, head, n] = query[token, head] . key[paths[token, n], its key head], for n < lengths[token]"""
    _kernel(_Scores, query.shape[1], *key.shape[1:])([query, key, paths, lengths, scores], [*paths.shape])


def weighted_values(weights: Tensor, value: Tensor, paths: Tensor, lengths: Tensor) -> Tensor:
    """`weights` are laid out as the scores are."""
    outputs = value.new_empty(*weights.shape[:2], value.shape[2])
    _kernel(_Mixture, weights.shape[1], *value.shape[1:])([outputs, value, paths, lengths, weights], [*paths.shape])
    return outputs


class _AlongPaths(Kernel):
    """A thread takes one key head of one token at a time."""

    def __init__(self, heads: int, key_heads: int, width: int) -> None:
        super().__init__(tensors=5, numbers=2)
        self._by_head, self._cache, self._paths, lengths, self._by_pair = self._tensors
        (tokens, self._longest), code = self._numbers, self._code
        self._key_heads, self._width, group = INTEGER(key_heads), width, heads // key_heads
        self._sums = [code.alloca(VECTOR) for _ in range(max(group, width // LANES))]
        with self._shared_out(code.mul(tokens, self._key_heads), INTEGER(1)) as work:
            self._token, self._key_head = code.udiv(work, self._key_heads), code.urem(work, self._key_heads)
            self._length = self._integer(lengths, self._token)
            self._body([code.add(code.mul(work, INTEGER(group)), INTEGER(head)) for head in range(group)])

    def _body(self, rows: list[Any]) -> None:
        """`rows` are those of the key head's query heads."""
        raise NotImplementedError

    @contextmanager
    def _path(self) -> Iterator[tuple[Any, list[Any]]]:
        """Each place on it, and the vectors of the key or value there."""
        code = self._code
        with self._loop(INTEGER(0), self._length, INTEGER(1)) as place:
            later = self._lesser(code.add(place, INTEGER(_SLOTS_AHEAD)), code.sub(self._length, INTEGER(1)))
            for address in self._parts(self._cache, self._cache_row(later), _NUMBERS_IN_A_LINE):
                self._prefetch(address)
            yield place, list(map(self._vector, self._parts(self._cache, self._cache_row(place))))

    def _cache_row(self, place: Any) -> Any:
        slot = self._integer(self._paths, self._code.add(self._code.mul(self._token, self._longest), place))
        return self._code.add(self._code.mul(slot, self._key_heads), self._key_head)

    def _parts(self, matrix: Any, row: Any, size: int = LANES) -> list[Any]:
        return [self._cell(matrix, row, INTEGER(self._width), INTEGER(at)) for at in range(0, self._width, size)]


class _Scores(_AlongPaths):
    def _body(self, rows: list[Any]) -> None:
        with self._path() as (place, key):
            for row, total in zip(rows, self._sums, strict=False):
                self._code.store(VECTOR(None), total)
                for address, part in zip(self._parts(self._by_head, row), key, strict=True):
                    self._add_product(total, self._vector(address), part)
                self._code.store(self._sum_of_lanes(total), self._cell(self._by_pair, row, self._longest, place))


class _Mixture(_AlongPaths):
    def _body(self, rows: list[Any]) -> None:
        for row in rows:
            for total in self._sums:
                self._code.store(VECTOR(None), total)
            with self._path() as (place, value):
                weight = self._in_all_lanes(self._code.load(self._cell(self._by_pair, row, self._longest, place)))
                for total, part in zip(self._sums, value, strict=False):
                    self._add_product(total, weight, part)
            for total, address in zip(self._sums, self._parts(self._by_head, row), strict=False):
                self._store(self._code.load(total), address)


@cache
def _kernel(kind: type[_AlongPaths], heads: int, key_heads: int, width: int) -> Kernel:
    return kind(heads, key_heads, width)
