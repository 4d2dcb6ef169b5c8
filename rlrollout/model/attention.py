"""The attention function that we give to `transformers`, for sampling and training alike."""

from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from rlrollout.model.layout import Layout, TileBatch

ATTENTION_NAME = "rlrollout_tree"

_MAX_KEPT_KEYS_PER_TOKEN = 384  # past this, the backward pass recomputes the scores instead of keeping them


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
    tree_layout: Layout,
    tree_store: KeyValueStore | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))  # [tokens, heads, width]
    if tree_store is not None:
        key, value = tree_store.write(module.layer_idx, tree_layout.slots, key, value)  # type: ignore[arg-type]
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    attend: Any = partial(_attend, scale=scale, window=sliding_window, softcap=softcap)
    if torch.is_grad_enabled() and tree_layout.pairs > _MAX_KEPT_KEYS_PER_TOKEN * len(query):
        attend = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
    outputs = [attend(query, key, value, batch) for batch in tree_layout.batches]
    joined = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    return joined.index_select(0, tree_layout.output_rows)[None], None


def _attend(
    query: Tensor, key: Tensor, value: Tensor, batch: TileBatch, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    (tiles, queries), (_, heads, width), key_heads = batch.rows.shape, query.shape, key.shape[1]

    def gather(source: Tensor, index: Tensor) -> Tensor:
        # Query heads that share a key head become further rows of one product, so keys are never repeated.
        picked = source.index_select(0, index.view(-1)).view(tiles, index.shape[1], key_heads, -1)
        return picked.transpose(1, 2).reshape(tiles, key_heads, -1, width)

    query, key, value = gather(query, batch.rows), gather(key, batch.slots), gather(value, batch.slots)
    mask = batch.mask(window, query.dtype)[:, None, :, None]
    if softcap is None and prefers_fused_kernel(query):
        mask = mask.expand(-1, -1, -1, heads // key_heads, -1).flatten(2, 3)
        output = scaled_dot_product_attention(query, key, value, mask, scale=scale)
    else:
        scores = (query * scale) @ key.transpose(2, 3)
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        weights = (scores.unflatten(2, (queries, -1)) + mask).softmax(-1)
        output = weights.flatten(2, 3) @ value
    return output.reshape(tiles, key_heads, queries, -1).transpose(1, 2).reshape(tiles * queries, heads, width)


def prefers_fused_kernel(query: Tensor) -> bool:
    """On a CPU, plain products train about three times as fast as the fused kernel."""
    return query.is_cuda


AttentionInterface.register(ATTENTION_NAME, tree_attention)
