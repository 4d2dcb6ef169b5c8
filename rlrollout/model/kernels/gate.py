"""silu(gate) * up, and its gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS_AT_ONCE = 1024


@triton.jit
def _kernel(gate, up, upstream, gated, by_gate, by_up, gate_stride, up_stride, width, block: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    real, cell = column < width, row * width + column
    gates = tl.load(gate + row * gate_stride + column, real).to(tl.float32)
    ups = tl.load(up + row * up_stride + column, real).to(tl.float32)
    opening = tl.sigmoid(gates)
    tl.store(gated + cell, gates * opening * ups, real)
    if upstream is not None:
        opened = tl.load(upstream + cell, real).to(tl.float32) * opening
        tl.store(by_gate + cell, opened * ups * (1 + gates * (1 - opening)), real)
        tl.store(by_up + cell, opened * gates, real)


def _launch(gate: Tensor, up: Tensor, upstream: Tensor | None, *outputs: Tensor | None) -> None:
    width = gate.shape[-1]
    gate, up = gate.view(-1, width), up.view(-1, width)
    with torch.cuda.device_of(gate):
        _kernel[len(gate), triton.cdiv(width, _COLUMNS_AT_ONCE)](
            gate, up, upstream, *outputs, gate.stride(0), up.stride(0), width, _COLUMNS_AT_ONCE
        )


def forward(gate: Tensor, up: Tensor) -> Tensor:
    _launch(gate, up, None, gated := gate.new_empty(gate.shape), None, None)
    return gated


def backward(gate: Tensor, up: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The output again, and the gradients by `gate` and by `up`."""
    gated, by_gate, by_up = (gate.new_empty(gate.shape) for _ in range(3))
    _launch(gate, up, upstream.contiguous(), gated, by_gate, by_up)
    return gated, by_gate, by_up
