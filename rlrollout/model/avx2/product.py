"""A float32 matrix product for a few rows, which fetches the next weights while it multiplies by these.

On AVX2 the libraries wait for memory and then compute, and a decode step pays for both in turn.
"""

from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor

from rlrollout.model.avx2 import LANES
from rlrollout.model.avx2.kernel import INTEGER, VECTOR, Kernel

_ROWS, _COLUMNS = 4, 3  # a tile's 12 sums and its operands fill the 16 vector registers
_TILES_AHEAD = 2
_MOST_ROWS = 128  # beyond this the time goes on arithmetic, at which the libraries are better


def streamed_product(inputs: Tensor, weight: Tensor) -> Tensor:
    """inputs @ weight.T, for a contiguous float32 `weight` of a width that `avx2.serves`."""
    columns, width = weight.shape
    rows = inputs.numel() // width
    # The kernel checks nothing, so whatever is unusual goes to PyTorch.
    if not (0 < rows <= _MOST_ROWS and inputs.shape[-1] == width and inputs.dtype == torch.float32):
        return torch.nn.functional.linear(inputs, weight)
    inputs, outputs = inputs.contiguous(), inputs.new_empty((*inputs.shape[:-1], columns))
    share = -(-columns // (torch.get_num_threads() * _COLUMNS)) * _COLUMNS
    _kernel()([inputs, weight, outputs], [rows, columns, width, share])
    return outputs


class _Product(Kernel):
    """Each thread takes a share of the columns, and goes through it a tile at a time."""

    def __init__(self) -> None:
        super().__init__(tensors=3, numbers=4)
        self._inputs, self._weight, self._outputs = self._tensors
        self._rows, self._columns, self._width, share = self._numbers
        self._sums = {cell: self._code.alloca(VECTOR) for cell in product(range(_ROWS), range(_COLUMNS))}
        with self._shared_out(self._columns, share) as first:
            end = self._lesser(self._code.add(first, share), self._columns)
            with (
                self._loop(first, end, INTEGER(_COLUMNS)) as column,
                self._loop(INTEGER(0), self._rows, INTEGER(_ROWS)) as row,
            ):
                self._tile(row, column, end)

    def _tile(self, first_row: Any, first_column: Any, end: Any) -> None:
        code, sums, width = self._code, self._sums, self._width
        rows, columns = self._within(first_row, _ROWS, self._rows), self._within(first_column, _COLUMNS, end)
        # The tiles of these columns each fetch an equal part of some later columns' weights.
        tiles = code.udiv(code.add(self._rows, INTEGER(_ROWS - 1)), INTEGER(_ROWS))
        pace = code.udiv(code.add(tiles, INTEGER(_COLUMNS * LANES - 1)), tiles)
        steps, tile = code.udiv(width, INTEGER(LANES)), code.udiv(first_row, INTEGER(_ROWS))
        later = code.add(first_column, INTEGER(_TILES_AHEAD * _COLUMNS))
        fetched = self._cell(self._weight, later, width, code.mul(code.mul(tile, steps), pace))
        for total in sums.values():
            code.store(VECTOR(None), total)
        with self._loop(INTEGER(0), steps, INTEGER(1)) as step:
            self._prefetch(code.gep(fetched, [code.mul(step, pace)]))
            place = code.mul(step, INTEGER(LANES))
            weights = [self._vector(self._cell(self._weight, column, width, place)) for column in columns]
            for r, row in enumerate(rows):
                inputs = self._vector(self._cell(self._inputs, row, width, place))
                for c, weight in enumerate(weights):
                    self._add_product(sums[r, c], inputs, weight)
        for (r, c), total in sums.items():
            code.store(self._sum_of_lanes(total), self._cell(self._outputs, rows[r], self._columns, columns[c]))

    def _within(self, first: Any, count: int, end: Any) -> list[Any]:
        """A tile that overhangs the edge computes the last row or column again."""
        last = self._code.sub(end, INTEGER(1))
        return [self._lesser(self._code.add(first, INTEGER(offset)), last) for offset in range(count)]


_kernel = cache(_Product)
