"""Training attention on a GPU: each node of a prefix tree is a sequence for FlashAttention, and its path the keys."""

import logging
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from rlrollout.errors import describe
from rlrollout.model.device import is_recent_gpu
from rlrollout.model.prefix_tree import Node
from rlrollout.model.source import head_width

logger = logging.getLogger(__name__)

Sequences = tuple[Tensor, Tensor, int, int]  # where each one's queries and keys start, and the most of either

_WIDEST_HEAD = 128
_MOST_KEYS_PER_TOKEN = 8  # each node copies its path, so many short ones under a long prompt are better in tiles


def serves(module: Any, nodes: list[Node]) -> bool:
    config = module.config
    width, tokens = head_width(config), nodes[0].start + sum(len(node.tokens) for node in nodes)
    return bool(
        is_recent_gpu(module.device)
        and module.get_input_embeddings().weight.dtype == torch.bfloat16
        and torch.backends.cuda.is_flash_attention_available()
        and width % 8 == 0
        and width <= _WIDEST_HEAD
        and sum(node.end for node in nodes) <= _MOST_KEYS_PER_TOKEN * tokens
        and not getattr(config, "attn_logit_softcapping", None)
        and flash_agrees(module.device)
    )


class PathLayout:
    def __init__(self, nodes: list[Node], device: torch.device) -> None:
        """The nodes' slots must count up in this order, after those of any earlier keys."""

        def joined(parts: list[Any]) -> Tensor:
            return torch.from_numpy(np.concatenate(parts)).to(device)

        def starts(lengths: list[int]) -> Tensor:
            return torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device)

        self.tokens = joined([node.tokens for node in nodes])
        self.positions = joined([np.arange(node.start, node.end) for node in nodes])
        self.slots = joined([node.slots for node in nodes])
        self.key_rows = joined([ancestor.slots for node in nodes for ancestor in node.path()])
        queries, keys = [len(node.tokens) for node in nodes], [node.end for node in nodes]
        # At a length of 1 the kernel would take its decoding path.
        self.sequences = starts(queries), starts(keys), max(2, *queries), max(2, *keys)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """All are [tokens, heads, width]."""
        key, value = (tensor.index_select(0, self.key_rows) for tensor in (key, value))
        return flash(query.contiguous(), key, value, self.sequences, scale, window)


def flash(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float, window: int | None) -> Tensor:
    """Causal, with each sequence's last query on its last key."""
    reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    outputs = torch.ops.aten._flash_attention_forward(
        query, key, value, *sequences, 0.0, True, False, scale=scale, **reach
    )
    output: Tensor = outputs[0]
    return output


def plain(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float, window: int | None) -> Tensor:
    """What `flash` must give."""
    outputs, (query_starts, key_starts) = [], (starts[1:-1].tolist() for starts in sequences[:2])
    split = query.tensor_split(query_starts), key.tensor_split(key_starts), value.tensor_split(key_starts)
    for own in zip(*split, strict=True):
        places = torch.arange(len(own[1]), device=query.device)
        behind = places[-len(own[0]) :, None] - places
        mask = (behind >= 0) & (behind < (window or len(places)))
        queries, keys, values = (tensor.transpose(0, 1).float() for tensor in own)
        outputs.append(scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1).to(query.dtype)


@cache
@torch.enable_grad()
def flash_agrees(device: torch.device) -> bool:
    """The operator is private to PyTorch, so it is tried once, forward and backward, before it is trusted."""
    generator = torch.Generator().manual_seed(0)
    upstream, query, key, value = (
        torch.randn(tokens, heads, 64, generator=generator).to(device, torch.bfloat16).requires_grad_()
        for tokens, heads in ((12, 4), (12, 4), (25, 2), (25, 2))
    )
    query_starts, key_starts = torch.tensor([[0, 6, 7, 12], [0, 6, 13, 25]], dtype=torch.int32, device=device)
    inputs, sequences = (query, key, value), (query_starts, key_starts, 6, 12)
    try:
        for window in (None, 4):
            outputs = [attend(query, key, value, sequences, 0.125, window) for attend in (flash, plain)]
            given, expected = ((output, *torch.autograd.grad(output, inputs, upstream)) for output in outputs)
            torch.testing.assert_close(given, expected, atol=0.06, rtol=0.06)
    except (RuntimeError, AssertionError) as error:
        logger.warning(f"Training goes on without FlashAttention, and is slower. {describe(error)}")
        return False
    return True
