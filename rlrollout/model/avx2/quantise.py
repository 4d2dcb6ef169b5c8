"""Rounds the rows of a float32 matrix to 16-bit integers, laid out for `integer_product`.

Each row is scaled to the same length, so that no sum of products can overflow 32 bits, however long the rows are.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from torch import Tensor

from rlrollout.model.avx2 import LANES
from rlrollout.model.avx2.kernel import INTEGER, PAIRS, VECTOR, Kernel

_LENGTH = 32767.0
_LEAST_SQUARE = 1e-30  # sums start here, so that none is zero or subnormal
_NUMBERS_AHEAD = 1024


class Quantised(NamedTuple):
    pairs: Tensor  # [panels, pairs of neighbours in a row, rows in a panel]; zeros pad a row to whole vectors
    scales: Tensor  # of each row; not finite if any of its numbers is not


def quantise(matrix: Tensor, panel: int) -> Quantised:
    """Rows shorter than 1e-15 lose precision, and those longer than 1e19 are not finite."""
    assert matrix.is_cpu and matrix.dtype == torch.float32
    transposed = matrix.stride(0) == 1 and len(matrix) % LANES == 0
    if not transposed and (matrix.stride(1) != 1 or matrix.shape[1] % LANES):
        matrix = torch.nn.functional.pad(matrix, (0, -matrix.shape[1] % LANES)).contiguous()
    (rows, width), unit = matrix.shape, math.lcm(panel, LANES)
    panels, pairs = math.ceil(rows / panel), math.ceil(width / LANES) * LANES // 2
    share = max(1, math.ceil(rows / (torch.get_num_threads() * unit))) * unit
    quantised = Quantised(matrix.new_empty((panels, pairs, panel), dtype=torch.int32), matrix.new_empty(rows))
    kernel = _kernel(_Columns if transposed else _Rows, panel)
    kernel([matrix, *quantised], [rows, width, matrix.stride(int(transposed)), pairs, share])
    return quantised


class _Quantiser(Kernel):
    def __init__(self, panel: int) -> None:
        super().__init__(tensors=3, numbers=5)
        self._panel, (self._matrix, self._pairs, self._scales) = panel, self._tensors
        rows, self._width, self._stride, self._pair_count, share = self._numbers
        self._squares = self._code.alloca(VECTOR)
        with self._shared_out(rows, share) as first:
            self._body(first, self._lesser(self._code.add(first, share), rows))

    def _body(self, first: Any, end: Any) -> None:
        raise NotImplementedError

    def _scale(self, squares: Any) -> Any:
        return self._code.fmul(self._call("llvm.sqrt.v8f32", VECTOR, squares), VECTOR([1 / _LENGTH] * LANES))

    def _rounded(self, numbers: Any, factor: Any) -> Any:
        return self._call("llvm.x86.avx.cvt.ps2dq.256", PAIRS, self._code.fmul(numbers, factor))

    def _place(self, row: Any, pair: Any) -> Any:
        return self._in_panels(self._pairs, self._panel, self._pair_count, row, pair)


class _Rows(_Quantiser):
    def _body(self, first: Any, end: Any) -> None:
        code, total, half = self._code, self._squares, LANES // 2
        with self._loop(first, end, INTEGER(1)) as row:
            code.store(VECTOR([_LEAST_SQUARE] * LANES), total)
            with self._loop(INTEGER(0), self._width, INTEGER(LANES)) as place:
                numbers = self._vector(address := self._cell(self._matrix, row, self._stride, place))
                self._prefetch(code.gep(address, [INTEGER(_NUMBERS_AHEAD)]))
                self._add_product(total, numbers, numbers)
            scale = self._scale(self._in_all_lanes(self._sum_of_lanes(total)))
            code.store(code.extract_element(scale, INTEGER(0)), code.gep(self._scales, [row]))
            factor = code.fdiv(VECTOR([1.0] * LANES), scale)
            with self._loop(INTEGER(0), self._pair_count, INTEGER(half)) as pair:
                numbers = self._vector(self._cell(self._matrix, row, self._stride, code.add(pair, pair)))
                narrow = code.trunc(self._rounded(numbers, factor), ir.VectorType(ir.IntType(16), LANES))
                pairs = code.bitcast(narrow, ir.VectorType(VECTOR.element, half))
                for lane in map(INTEGER, range(half)):
                    code.store(code.extract_element(pairs, lane), self._place(row, code.add(pair, lane)))


class _Columns(_Quantiser):
    """Of a transposed matrix, whose rows lie across the lines of its memory."""

    def _body(self, first: Any, end: Any) -> None:
        code, total, lanes = self._code, self._squares, INTEGER(LANES)
        with self._loop(first, end, lanes) as row:
            self._store(VECTOR([_LEAST_SQUARE] * LANES), code.gep(self._scales, [row]))
        with self._loop(INTEGER(0), self._width, INTEGER(1)) as line, self._loop(first, end, lanes) as row:
            self._prefetch(self._cell(self._matrix, code.add(line, INTEGER(2)), self._stride, row))
            numbers = self._vector(self._cell(self._matrix, line, self._stride, row))
            code.store(self._vector(squares := code.gep(self._scales, [row])), total)
            self._add_product(total, numbers, numbers)
            self._store(code.load(total), squares)
        with self._loop(first, end, lanes) as row:
            self._store(self._scale(self._vector(scales := code.gep(self._scales, [row]))), scales)
        with self._loop(INTEGER(0), self._pair_count, INTEGER(1)) as pair, self._loop(first, end, lanes) as row:
            factor = code.fdiv(VECTOR([1.0] * LANES), self._vector(code.gep(self._scales, [row])))
            line = code.add(pair, pair)
            low, high = (self._line(each, row, factor) for each in (line, code.add(line, INTEGER(1))))
            pairs = code.or_(code.and_(low, PAIRS([0xFFFF] * LANES)), code.shl(high, PAIRS([16] * LANES)))
            for lane in range(0, LANES, together := math.gcd(self._panel, LANES)):
                chosen = ir.VectorType(PAIRS.element, together)(list(range(lane, lane + together)))
                self._store(code.shuffle_vector(pairs, pairs, chosen), self._place(code.add(row, INTEGER(lane)), pair))

    def _line(self, line: Any, row: Any, factor: Any) -> Any:
        """Zeros, past the last."""
        code, real = self._code, self._lesser(line, self._code.sub(self._width, INTEGER(1)))
        rounded = self._rounded(self._vector(self._cell(self._matrix, real, self._stride, row)), factor)
        return code.select(code.icmp_signed("==", line, real), rounded, PAIRS(None))


@cache
def _kernel(kind: type[_Quantiser], panel: int) -> Kernel:
    return kind(panel)
