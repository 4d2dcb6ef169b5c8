"""What the kernels share: writing loops and vectors in LLVM's language, compiling them, and running them."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from llvmlite import binding, ir
from torch import Tensor

from rlrollout.model.avx2 import LANES

INTEGER, _FLAG, _FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
VECTOR, PAIRS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_FLAG, LANES)  # a pair is two 16-bit integers
_OPENMP = ctypes.CDLL(None)  # importing PyTorch has loaded it


class Kernel:
    """A subclass writes its body. Nothing is checked when it runs, so its caller must vouch for every shape."""

    def __init__(self, tensors: int, numbers: int) -> None:
        self._module = ir.Module()
        function = ir.Function(self._module, ir.FunctionType(ir.VoidType(), [INTEGER.as_pointer()]), "run")
        (self._job,), code = function.args, ir.IRBuilder(function.append_basic_block())
        self._code = code
        fields = [code.load(code.gep(self._job, [INTEGER(1 + index)])) for index in range(tensors + numbers)]
        self._tensors = [code.inttoptr(each, _FLOAT.as_pointer()) for each in fields[:tensors]]
        self._numbers = fields[tensors:]

    def __call__(self, tensors: list[Tensor], numbers: list[int]) -> None:
        fields = [0, *map(Tensor.data_ptr, tensors), *numbers]  # first, the next work that no thread has taken
        _OPENMP.GOMP_parallel(self._compiled[0], (ctypes.c_int64 * len(fields))(*fields), torch.get_num_threads(), 0)

    @cached_property
    def _compiled(self) -> tuple[ctypes.c_void_p, object]:
        """The address, and what keeps the code there."""
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_default_triple().create_target_machine(features="+avx2,+fma")
        module = binding.parse_assembly(str(self._module))
        passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(2))
        passes.getModulePassManager().run(module, passes)
        engine = binding.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        return ctypes.c_void_p(engine.get_function_address("run")), engine

    @contextmanager
    def _shared_out(self, total: Any, share: Any) -> Iterator[Any]:
        """The whole body, for the start of each share of the work. OpenMP may give fewer threads than are asked for."""
        code = self._code
        with self._loop(INTEGER(0), total, share):
            first = code.atomic_rmw("add", self._job, share, "monotonic")
            with code.if_then(code.icmp_signed(">=", first, total)):
                code.ret_void()
            yield first
        code.ret_void()

    def _prefetch(self, address: Any) -> None:
        self._call("llvm.prefetch.p0", ir.VoidType(), address, _FLAG(0), _FLAG(2), _FLAG(1))  # to read, as data

    def _add_product(self, total: Any, one: Any, other: Any) -> None:
        self._code.store(self._call("llvm.fma.v8f32", VECTOR, one, other, self._code.load(total)), total)

    def _sum_of_lanes(self, total: Any) -> Any:
        return self._call("llvm.vector.reduce.fadd.v8f32", _FLOAT, _FLOAT(-0.0), self._code.load(total))

    def _in_all_lanes(self, number: Any) -> Any:
        first = self._code.insert_element(VECTOR(None), number, _FLAG(0))
        return self._code.shuffle_vector(first, first, ir.VectorType(_FLAG, LANES)(None))

    def _integer(self, tensor: Any, index: Any) -> Any:
        return self._code.load(self._code.gep(self._code.bitcast(tensor, INTEGER.as_pointer()), [index]))

    def _store(self, vector: Any, address: Any) -> None:
        self._code.store(vector, self._code.bitcast(address, vector.type.as_pointer()), align=4)

    def _lesser(self, one: Any, other: Any) -> Any:
        return self._call("llvm.smin.i64", INTEGER, one, other)

    def _cell(self, matrix: Any, row: Any, width: Any, column: Any) -> Any:
        return self._code.gep(matrix, [self._code.add(self._code.mul(row, width), column)])

    def _in_panels(self, matrix: Any, panel: int, width: Any, row: Any, column: Any) -> Any:
        """A cell of a matrix that is laid out as [panels, columns, rows in a panel]."""
        code, size = self._code, INTEGER(panel)
        return self._cell(matrix, code.add(code.mul(code.udiv(row, size), width), column), size, code.urem(row, size))

    def _vector(self, address: Any) -> Any:
        return self._code.load(self._code.bitcast(address, VECTOR.as_pointer()), align=4)

    def _call(self, name: str, returns: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(returns, [each.type for each in arguments])
        function = self._module.globals.get(name) or ir.Function(self._module, kind, name)
        return self._code.call(function, arguments, fastmath=["reassoc"] if returns == _FLOAT else [])

    @contextmanager
    def _loop(self, start: Any, stop: Any, step: Any) -> Iterator[Any]:
        code, before = self._code, self._code.block
        test, body, after = (code.append_basic_block() for _ in range(3))
        code.branch(test)
        code.position_at_end(test)
        index = code.phi(INTEGER)
        index.add_incoming(start, before)
        code.cbranch(code.icmp_signed("<", index, stop), body, after)
        code.position_at_end(body)
        yield index
        index.add_incoming(code.add(index, step), code.block)
        code.branch(test)
        code.position_at_end(after)
