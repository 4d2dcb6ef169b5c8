"""Decode steps as CUDA graphs: one launch in place of hundreds, for each of a few padded shapes."""

import logging
from collections.abc import Callable, Hashable
from functools import partial

import torch
from torch import Tensor

from rlrollout.errors import describe
from rlrollout.sampler.burst import Burst, NextTokens

logger = logging.getLogger(__name__)

Step = Callable[[], None]
Recorder = Callable[[Step], Step]  # records a function's kernels, and returns a way to run them on the same memory

_MOST_GRAPHS = 256


class CudaRecorder:
    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()  # graphs never run at once, so they share their scratch memory

    def __call__(self, function: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which waits for the whole device, the learner's work included.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            function()
        finally:
            graph.capture_end()
        return graph.replay


class DecodeGraphs:
    def __init__(self, next_tokens: NextTokens, make_recorder: Callable[[], Recorder]) -> None:
        self.working = True
        self._next_tokens, self._make_recorder = next_tokens, make_recorder
        self._graphs: dict[Hashable, tuple[Burst, Step]] = {}  # least recently used first
        self._record = make_recorder()

    def __len__(self) -> int:
        return len(self._graphs)

    def forget(self) -> None:
        """Call when memory that the graphs point at has moved."""
        self._graphs.clear()
        self._record = self._make_recorder()

    def run(self, burst: Burst) -> tuple[Tensor, Tensor]:
        """The results hold only until the next call."""
        if known := self._graphs.pop(shape := burst.shape, None):
            known[0].become(burst)
        burst, step = self._graphs[shape] = known or (burst, self._checked_recording(burst))
        if len(self._graphs) > _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        for _ in range(burst.steps):
            step()
        return burst.results()

    def _checked_recording(self, burst: Burst) -> Step:
        plain = partial(burst.advance, self._next_tokens)
        plain()
        expected = burst.rewind()
        try:
            replay = self._record(plain)
            burst.rewind()
            replay()
            torch.testing.assert_close(burst.rewind(), expected, equal_nan=True)
        except (RuntimeError, AssertionError) as error:
            self.working = False
            logger.warning(f"Decoding goes on without CUDA graphs, and is slower. {describe(error)}")
            burst.rewind()
            return plain
        return replay
