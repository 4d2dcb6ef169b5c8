"""The attention function that we give to `transformers`, for sampling and training alike."""

from functools import partial
from itertools import batched, chain
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from rlrollout.model import kernels
from rlrollout.model.layout import Layout
from rlrollout.model.pair_attention import PairLayout
from rlrollout.model.path_attention import PathLayout

ATTENTION_NAME = "rlrollout_tree"
AnyLayout = Layout | PairLayout | PathLayout

_MOST_KEPT = 640  # numbers for each head of each token; past this, the backward pass recomputes them


class KeyValueStore(Protocol):
    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Stores new keys and values, and returns all of the layer's, indexed by slot."""


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree_layout: AnyLayout,
    tree_store: KeyValueStore | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))  # [tokens, heads, width]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    seen = tree_store.write(module.layer_idx, tree_layout.slots, key, value) if tree_store else (key, value)  # type: ignore[arg-type]
    if isinstance(tree_layout, PathLayout):
        return tree_layout.attend(query, *seen, scale, sliding_window)[None], None
    if isinstance(tree_layout, PairLayout):
        return tree_layout.attend(query, *seen, scale, sliding_window, softcap), None
    parts = []
    if tree_layout.trunk_slots is not None:
        key, value = (tensor.index_select(0, tree_layout.trunk_slots) for tensor in seen)
        parts.append(_attend_in_order(query[: tree_layout.trunk_rows], key, value, scale))
    if tree_layout.batches:
        parts.append(_attend_in_tiles(tree_layout, query, *seen, scale, sliding_window, softcap))
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0], None


def _attend_in_tiles(
    layout: Layout, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    (_, heads, width), key_heads = query.shape, key.shape[1]
    # Query heads that share a key head become further rows of one product, so keys are never repeated.
    query, key, value = (tensor.reshape(len(tensor) * key_heads, -1) for tensor in (query, key, value))
    if (shape := (heads, key_heads, window)) not in layout.derived:
        layout.derived[shape] = _plan(layout, key_heads, heads // key_heads, window, query.dtype)
    gathers, output_rows = layout.derived[shape]
    fused = softcap is None and prefers_fused_kernel(query)
    if fused and query.is_cpu:
        outputs = _FusedOnCpu.apply(gathers, scale, query, key, value)
    else:
        attend: Any = _attend
        if torch.is_inference_mode_enabled() and kernels.available(query.device):
            from rlrollout.model.kernels.attention import attend_in_place as attend
        kept = 2 * width * sum(len(gather.keys) for gather in gathers) + (0 if fused else heads * layout.pairs)
        if torch.is_grad_enabled() and kept > _MOST_KEPT * heads * len(layout.tokens):
            attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
        outputs = [attend(query, key, value, gather, scale, softcap) for gather in gathers]
    joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return joined.index_select(0, output_rows).view(1, -1, heads, width)


def _attend_in_order(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """The last query is on the last key. The kernel counts from the first, so empty queries go in front."""
    before = len(key) - len(query)
    query = nn.functional.pad(query, (0, 0, 0, 0, before, 0)) if before else query
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    output = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    return output.transpose(1, 2)[:, before:]


class _Gather(NamedTuple):
    """Rows of [tokens x key heads] tensors, in the order [tiles, key heads, tokens]."""

    queries: Tensor
    keys: Tensor
    mask: Tensor

    def take(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (tiles, _, rows, keys), width = self.mask.shape, key.shape[1]
        key, value = (tensor.index_select(0, self.keys).view(tiles, -1, keys, width) for tensor in (key, value))
        return query.index_select(0, self.queries).view(tiles, -1, rows, width), key, value


def _plan(
    layout: Layout, key_heads: int, group: int, window: int | None, dtype: torch.dtype
) -> tuple[list[_Gather], Tensor]:
    head = torch.arange(key_heads, device=layout.tokens.device)

    def spread(index: Tensor) -> Tensor:
        return (index[:, None] * key_heads + head[:, None]).flatten()

    start, place, height = layout.places[:, :, None]
    gathers = [_Gather(spread(b.rows), spread(b.slots), b.mask(window, dtype, group)) for b in layout.batches]
    return gathers, (start * key_heads + head * height + place).flatten()


def _attend(query: Tensor, key: Tensor, value: Tensor, gather: _Gather, scale: float, softcap: float | None) -> Tensor:
    joined_width, (query, key, value) = query.shape[1], gather.take(query, key, value)
    if softcap is None and prefers_fused_kernel(query):
        output = scaled_dot_product_attention(query, key, value, gather.mask, scale=scale)
    else:
        scores = (query * scale) @ key.transpose(2, 3)
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        output = scores.add_(gather.mask).softmax(-1) @ value
    return output.reshape(-1, joined_width)


class _FusedOnCpu(torch.autograd.Function):
    """The operators behind `scaled_dot_product_attention`, with their inputs gathered again instead of kept."""

    @staticmethod
    def forward(ctx: Any, gathers: list[_Gather], scale: float, *inputs: Tensor) -> tuple[Tensor, ...]:
        attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        results = [attend(*gather.take(*inputs), attn_mask=gather.mask, scale=scale) for gather in gathers]
        ctx.save_for_backward(*inputs, *chain(*results))
        ctx.gathers, ctx.scale = gathers, scale
        return tuple(output.reshape(-1, inputs[0].shape[1]) for output, _ in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        differentiate = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        query, key, value, *results = ctx.saved_tensors
        totals = [torch.zeros_like(each) for each in (query, key, value)]
        for gather, upstream, (output, normaliser) in zip(ctx.gathers, gradients, batched(results, 2), strict=True):
            operands = upstream.reshape_as(output), *gather.take(query, key, value), output, normaliser
            parts = differentiate(*operands, 0.0, False, attn_mask=gather.mask, scale=ctx.scale)
            for total, rows, part in zip(totals, (gather.queries, gather.keys, gather.keys), parts, strict=True):
                total.index_add_(0, rows, part.reshape(len(rows), -1))
        return None, None, *totals


def prefers_fused_kernel(query: Tensor) -> bool:
    """It keeps no scores for the backward pass. But on a CPU in bfloat16, plain products are three times as fast."""
    return query.is_cuda or (query.dtype == torch.float32 and torch.is_grad_enabled())


AttentionInterface.register(ATTENTION_NAME, tree_attention)
