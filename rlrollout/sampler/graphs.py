"""Decode steps as CUDA graphs: one launch in place of hundreds, for each of a few padded shapes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlrollout.errors import describe
from rlrollout.model.layout import Layout

logger = logging.getLogger(__name__)

# Records a function's kernels, and returns its output tensor and a way to run them again on the same memory.
Recorder = Callable[[Callable[[], Tensor]], tuple[Tensor, Callable[[], None]]]

_USES_BEFORE_RECORDING = 2  # a recording costs several steps, and many shapes come only once
_MOST_GRAPHS = 256


class CudaRecorder:
    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()  # graphs never run at once, so they share their scratch memory

    def __call__(self, function: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], None]]:
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which waits for the whole device, the learner's work included.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            output = function()
        finally:
            graph.capture_end()
        return output, graph.replay


@dataclass
class _Graph:
    layout: Layout
    output: Tensor
    replay: Callable[[], None]


class DecodeGraphs:
    def __init__(self, forward: Callable[[Layout], Tensor], make_recorder: Callable[[], Recorder]) -> None:
        self.working = True
        self._forward, self._make_recorder = forward, make_recorder
        self._graphs: dict[tuple[torch.Size, ...], _Graph] = {}
        self._uses: dict[tuple[torch.Size, ...], int] = {}
        self._record = make_recorder()

    def __len__(self) -> int:
        return len(self._graphs)

    def forget(self) -> None:
        """Call when memory that the graphs point at has moved."""
        self._graphs.clear()
        self._record = self._make_recorder()

    def run(self, layout: Layout) -> Tensor:
        """The result holds only until the next call."""
        shape = tuple(tensor.shape for tensor in layout.tensors())
        if graph := self._graphs.get(shape):
            for kept, new in zip(graph.layout.tensors(), layout.tensors(), strict=True):
                kept.copy_(new)
            graph.replay()
            return graph.output
        plain = self._forward(layout)
        self._uses[shape] = self._uses.get(shape, 0) + 1
        if self._uses[shape] >= _USES_BEFORE_RECORDING and len(self._graphs) < _MOST_GRAPHS:
            try:
                self._graphs[shape] = self._checked_graph(layout, plain)
            except (RuntimeError, AssertionError) as error:
                self.working = False
                logger.warning(f"Decoding goes on without CUDA graphs, and is slower. {describe(error)}")
        return plain

    def _checked_graph(self, layout: Layout, plain: Tensor) -> _Graph:
        layout.derived.clear()  # masks and indices must be worked out inside the graph
        output, replay = self._record(lambda: self._forward(layout))
        layout.derived.clear()
        replay()
        torch.testing.assert_close(output, plain, atol=0.02, rtol=0.02)
        return _Graph(layout, output, replay)
