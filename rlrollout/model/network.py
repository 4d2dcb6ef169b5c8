"""A `transformers` model, run on prefix trees."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlrollout.model import path_attention
from rlrollout.model.attention import ATTENTION_NAME, AnyLayout, KeyValueStore
from rlrollout.model.layout import Layout, trunk_tiles
from rlrollout.model.lean_layers import use_lean_layers
from rlrollout.model.logprobs import LogitTransform, token_logprobs
from rlrollout.model.prefix_tree import Node, Span, cut
from rlrollout.model.products import choose_products


class Network:
    def __init__(self, module: Any, may_round: bool = False) -> None:
        self._may_round, self.product = may_round, choose_products(module.get_input_embeddings().weight, may_round)
        module.set_attn_implementation(ATTENTION_NAME)
        use_lean_layers(module, self.product)
        self.module = module.eval()  # dropout would make the learner disagree with the sampler
        self.device: torch.device = module.device
        self.softcap: float | None = getattr(module.config, "final_logit_softcapping", None)
        self.tile_tokens = 64 if self.device.type == "cpu" else 256
        unusual = ("attn_logit_softcapping", "sliding_window")
        self._has_trunks = self.device.type == "cpu" and not any(getattr(module.config, key, None) for key in unusual)

    def trunk(self, tiles: list[list[Span]]) -> int:
        return trunk_tiles(tiles) if self._has_trunks else 0

    def lay_out(self, tiles: list[list[Span]]) -> Layout:
        return Layout(tiles, self.device, trunk=self.trunk(tiles))

    def lay_out_nodes(self, nodes: list[Node]) -> AnyLayout:
        """For training."""
        if path_attention.serves(self.module, nodes):
            return path_attention.PathLayout(nodes, self.device)
        return self.lay_out(cut([Span(node, 0, len(node.tokens)) for node in nodes], self.tile_tokens))

    @property
    def head(self) -> nn.Linear:
        head: nn.Linear = self.module.get_output_embeddings()
        return head

    def hidden_states(self, layout: AnyLayout, store: KeyValueStore | None = None) -> Tensor:
        """The output layer's input for each token of the layout."""
        output = self.module.base_model(
            input_ids=layout.tokens[None],
            position_ids=layout.positions[None],
            use_cache=False,
            tree_layout=layout,
            tree_store=store,
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        transform = LogitTransform(self.softcap, temperature)
        return token_logprobs(hidden, self.head.weight, targets, transform, self.product)

    def recompute_layers(self, wanted: bool) -> None:
        """Whether the backward pass runs each layer again, instead of keeping its activations."""
        for layer in self.module.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                # Only the layer's own flag, so that the dropout inside it stays off.
                layer.gradient_checkpointing = layer.training = wanted
                layer._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)  # type: ignore[assignment]

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}

    def snapshot(self) -> "Network":
        """A copy that training leaves alone. It shares the weights that are frozen."""
        frozen = {id(weight): weight for weight in self.module.parameters() if not weight.requires_grad}
        return Network(copy.deepcopy(self.module, frozen).requires_grad_(False), self._may_round)
