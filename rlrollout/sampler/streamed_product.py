"""A float32 matrix product for a few rows, which fetches the next weights while it multiplies by these.

On AVX2 the libraries wait for memory and then compute, and a decode step pays for both in turn. LLVM compiles the
kernel in the process, with no C compiler, and it runs on PyTorch's own OpenMP threads.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import product
from typing import Any

import torch
from llvmlite import binding, ir
from torch import Tensor

_LANES = 8
_ROWS, _COLUMNS = 4, 3  # a tile's 12 sums and its operands fill the 16 vector registers
_TILES_AHEAD = 2
_MOST_ROWS = 128  # beyond this the time goes on arithmetic, at which the libraries are better
_INTEGER, _FLAG, _FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, _LANES)
_Job = ctypes.c_int64 * 8  # the next column that no thread has taken, and then the kernel's arguments
_OPENMP = ctypes.CDLL(None)  # importing PyTorch has loaded it


def serves(width: int) -> bool:
    return width % _LANES == 0 and hasattr(_OPENMP, "GOMP_parallel")


def streamed_product(inputs: Tensor, weight: Tensor) -> Tensor:
    """inputs @ weight.T, for a contiguous float32 `weight` of a width that it `serves`."""
    columns, width = weight.shape
    rows = inputs.numel() // width
    # The kernel checks nothing, so whatever is unusual goes to PyTorch.
    if not (0 < rows <= _MOST_ROWS and inputs.shape[-1] == width and inputs.dtype == torch.float32):
        return torch.nn.functional.linear(inputs, weight)
    inputs, outputs = inputs.contiguous(), inputs.new_empty((*inputs.shape[:-1], columns))
    threads = torch.get_num_threads()
    share = -(-columns // (threads * _COLUMNS)) * _COLUMNS
    job = _Job(0, inputs.data_ptr(), weight.data_ptr(), outputs.data_ptr(), rows, columns, width, share)
    address, _engine = _compiled()
    _OPENMP.GOMP_parallel(address, job, threads, 0)
    return outputs


@cache
def _compiled() -> tuple[ctypes.c_void_p, object]:
    """The kernel's address, and what keeps it there."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine(features="+avx2,+fma")
    module = binding.parse_assembly(str(_Kernel().module))
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2))
    passes.getModulePassManager().run(module, passes)
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return ctypes.c_void_p(engine.get_function_address("multiply")), engine


class _Kernel:
    """Each thread takes a share of the columns, and goes through it a tile at a time."""

    def __init__(self) -> None:
        self.module = ir.Module()
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [_INTEGER.as_pointer()]), "multiply")
        (job,), code = function.args, ir.IRBuilder(function.append_basic_block())
        self._code = code
        fields = [code.load(code.gep(job, [_INTEGER(index)])) for index in range(1, 8)]
        self._inputs, self._weight, self._outputs = (code.inttoptr(each, _FLOAT.as_pointer()) for each in fields[:3])
        self._rows, self._columns, self._width, share = fields[3:]
        self._sums = {cell: code.alloca(_VECTOR) for cell in product(range(_ROWS), range(_COLUMNS))}
        with self._loop(_INTEGER(0), self._columns, share):  # OpenMP may give fewer threads than were asked for
            first = code.atomic_rmw("add", job, share, "monotonic")
            end = self._lesser(code.add(first, share), self._columns)
            with (
                self._loop(first, end, _INTEGER(_COLUMNS)) as column,
                self._loop(_INTEGER(0), self._rows, _INTEGER(_ROWS)) as row,
            ):
                self._tile(row, column, end)
        code.ret_void()

    def _tile(self, first_row: Any, first_column: Any, end: Any) -> None:
        code, sums, width = self._code, self._sums, self._width
        rows, columns = self._within(first_row, _ROWS, self._rows), self._within(first_column, _COLUMNS, end)
        # The tiles of these columns each fetch an equal part of some later columns' weights.
        tiles = code.udiv(code.add(self._rows, _INTEGER(_ROWS - 1)), _INTEGER(_ROWS))
        pace = code.udiv(code.add(tiles, _INTEGER(_COLUMNS * _LANES - 1)), tiles)
        steps, tile = code.udiv(width, _INTEGER(_LANES)), code.udiv(first_row, _INTEGER(_ROWS))
        later = code.add(first_column, _INTEGER(_TILES_AHEAD * _COLUMNS))
        fetched = self._cell(self._weight, later, width, code.mul(code.mul(tile, steps), pace))
        for total in sums.values():
            code.store(_VECTOR(None), total)
        with self._loop(_INTEGER(0), steps, _INTEGER(1)) as step:
            wanted = code.gep(fetched, [code.mul(step, pace)])
            self._call("llvm.prefetch.p0", ir.VoidType(), wanted, _FLAG(0), _FLAG(2), _FLAG(1))  # to read, as data
            place = code.mul(step, _INTEGER(_LANES))
            weights = [self._vector(self._cell(self._weight, column, width, place)) for column in columns]
            for r, row in enumerate(rows):
                inputs = self._vector(self._cell(self._inputs, row, width, place))
                for c, weight in enumerate(weights):
                    code.store(self._call("llvm.fma.v8f32", _VECTOR, inputs, weight, code.load(sums[r, c])), sums[r, c])
        for (r, c), total in sums.items():
            number = self._call("llvm.vector.reduce.fadd.v8f32", _FLOAT, _FLOAT(-0.0), code.load(total))
            code.store(number, self._cell(self._outputs, rows[r], self._columns, columns[c]))

    def _within(self, first: Any, count: int, end: Any) -> list[Any]:
        """A tile that overhangs the edge computes the last row or column again."""
        last = self._code.sub(end, _INTEGER(1))
        return [self._lesser(self._code.add(first, _INTEGER(offset)), last) for offset in range(count)]

    def _lesser(self, one: Any, other: Any) -> Any:
        return self._call("llvm.smin.i64", _INTEGER, one, other)

    def _cell(self, matrix: Any, row: Any, width: Any, column: Any) -> Any:
        return self._code.gep(matrix, [self._code.add(self._code.mul(row, width), column)])

    def _vector(self, address: Any) -> Any:
        return self._code.load(self._code.bitcast(address, _VECTOR.as_pointer()), align=4)

    def _call(self, name: str, returns: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(returns, [each.type for each in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return self._code.call(function, arguments, fastmath=["reassoc"] if returns == _FLOAT else [])

    @contextmanager
    def _loop(self, start: Any, stop: Any, step: Any) -> Iterator[Any]:
        code, before = self._code, self._code.block
        test, body, after = (code.append_basic_block() for _ in range(3))
        code.branch(test)
        code.position_at_end(test)
        index = code.phi(_INTEGER)
        index.add_incoming(start, before)
        code.cbranch(code.icmp_signed("<", index, stop), body, after)
        code.position_at_end(body)
        yield index
        index.add_incoming(code.add(index, step), code.block)
        code.branch(test)
        code.position_at_end(after)
