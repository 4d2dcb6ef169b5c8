"""A matrix product of 16-bit integers, of which AVX2 multiplies twice as many at once as of floats."""

import math
from functools import cache
from itertools import product
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from rlrollout.model.avx2 import LANES
from rlrollout.model.avx2.kernel import INTEGER, PAIRS, VECTOR, Kernel
from rlrollout.model.avx2.quantise import Quantised, quantise

_NARROW = ir.VectorType(ir.IntType(16), 2 * LANES)
_ROWS, COLUMNS = 6, 2 * LANES  # a tile's 12 sums and its operands fill the 16 vector registers
_HEIGHTS = (_ROWS, 2, 1)
_ROWS_IN_A_BLOCK = 128 * _ROWS  # each panel of weights goes through them, so they should stay in a cache
_SHARES_FOR_A_THREAD, _PAIRS_AT_ONCE = 4, 2
_SPARE_NUMBERS = 128  # glibc puts an aligned block only in a hole that is a little larger


def pack(weight: Tensor) -> Quantised:
    """Its number of rows must be a multiple of `COLUMNS`."""
    return quantise(weight, COLUMNS)


def integer_product(inputs: Tensor, weight: Quantised, total: Tensor | None = None) -> Tensor:
    """inputs @ weight.T, added to `total` if that is given."""
    left, columns = quantise(inputs.flatten(0, -2), _ROWS), weight.scales.numel()
    pairs, shape = left.pairs.shape[1], (*inputs.shape[:-1], columns)
    outputs = inputs.new_empty(math.prod(shape) + _SPARE_NUMBERS).resize_(shape) if total is None else total
    assert weight.pairs.shape == (columns / COLUMNS, pairs, COLUMNS) and outputs.shape == shape
    assert outputs.is_cpu and outputs.is_contiguous() and outputs.dtype == torch.float32
    share = -(-columns // (torch.get_num_threads() * _SHARES_FOR_A_THREAD * COLUMNS)) * COLUMNS
    _kernel(total is not None)([*left, *weight, outputs], [left.scales.numel(), columns, pairs, share])
    return outputs


class _Product(Kernel):
    """Each thread takes a share of the columns, and goes down one panel of them at a time."""

    def __init__(self, adds: bool) -> None:
        super().__init__(tensors=5, numbers=4)
        self._inputs, self._input_scales, self._weight, self._weight_scales, self._outputs = self._tensors
        (rows, self._columns, self._pairs, share), code = self._numbers, self._code
        self._adds = adds
        self._sums = {cell: code.alloca(PAIRS) for cell in product(range(max(_HEIGHTS)), range(0, COLUMNS, LANES))}
        with (
            self._shared_out(self._columns, share) as first,
            self._loop(INTEGER(0), rows, INTEGER(_ROWS_IN_A_BLOCK)) as top,
            self._loop(first, self._lesser(code.add(first, share), self._columns), INTEGER(COLUMNS)) as column,
        ):
            start, end = top, self._lesser(code.add(top, INTEGER(_ROWS_IN_A_BLOCK)), rows)
            for height in _HEIGHTS:
                stop = code.sub(end, code.urem(code.sub(end, start), INTEGER(height)))
                with self._loop(start, stop, INTEGER(height)) as row:
                    self._tile([code.add(row, INTEGER(offset)) for offset in range(height)], column, top, end)
                start = stop

    def _tile(self, rows: list[Any], column: Any, top: Any, end: Any) -> None:
        code, parts = self._code, range(0, COLUMNS, LANES)
        sums = {cell: self._sums[cell] for cell in product(range(len(rows)), parts)}
        outputs = {
            (r, c): self._cell(self._outputs, rows[r], self._columns, code.add(column, INTEGER(c))) for r, c in sums
        }
        for cell, total in sums.items():
            code.store(PAIRS(None), total)
            self._prefetch(outputs[cell])
        # The tiles of this panel each fetch their part of the next one.
        weights, height = code.gep(self._weight, [code.mul(column, self._pairs)]), code.sub(end, top)
        size = code.mul(self._pairs, INTEGER(COLUMNS))
        fetched = code.gep(weights, [code.add(size, code.udiv(code.mul(size, code.sub(rows[0], top)), height))])
        pace = code.add(code.udiv(INTEGER(COLUMNS * len(rows) - 1), height), INTEGER(1))
        inputs = self._in_panels(self._inputs, _ROWS, self._pairs, rows[0], INTEGER(0))
        with self._loop(INTEGER(0), self._pairs, INTEGER(_PAIRS_AT_ONCE)) as first:
            self._prefetch(code.gep(fetched, [code.mul(first, pace)]))
            for pair in (code.add(first, INTEGER(offset)) for offset in range(_PAIRS_AT_ONCE)):
                right = {c: self._vector(self._cell(weights, pair, INTEGER(COLUMNS), INTEGER(c))) for c in parts}
                for r in range(len(rows)):
                    left = self._in_all_lanes(code.load(self._cell(inputs, pair, INTEGER(_ROWS), INTEGER(r))))
                    for c in parts:
                        operands = (code.bitcast(each, _NARROW) for each in (left, right[c]))
                        products = self._call("llvm.x86.avx2.pmadd.wd", PAIRS, *operands)
                        code.store(code.add(code.load(sums[r, c]), products), sums[r, c])
        for (r, c), total in sums.items():
            by_row = self._in_all_lanes(code.load(code.gep(self._input_scales, [rows[r]])))
            by_column = self._vector(code.gep(self._weight_scales, [code.add(column, INTEGER(c))]))
            result = code.fmul(code.fmul(code.sitofp(code.load(total), VECTOR), by_row), by_column)
            self._store(code.fadd(result, self._vector(outputs[r, c])) if self._adds else result, outputs[r, c])


_kernel = cache(_Product)
