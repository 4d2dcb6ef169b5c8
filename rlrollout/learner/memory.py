"""How many tokens one pass takes, and whether it recomputes layers, from the memory that there is."""

import logging
from typing import Any

import torch

from rlrollout.config.schema import LearnerConfig
from rlrollout.errors import EpisodeTooLong
from rlrollout.model.source import key_value_numbers

logger = logging.getLogger(__name__)

_SHARE_OF_FREE_MEMORY, _SHARE_FOR_A_STEM = 0.5, 0.15
_MOST_TOKENS = {"cpu": 768, "cuda": 16384}  # larger passes are no faster


def bytes_per_token_and_layer(config: Any, dtype: torch.dtype) -> int:
    """A generous estimate of the activations that a backward pass needs."""
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    return int((12 * config.hidden_size + 4 * inner + 512 * config.num_attention_heads) * dtype.itemsize)


class MemoryPlan:
    def __init__(
        self, settings: LearnerConfig, model: Any, dtype: torch.dtype, device: torch.device, free: int
    ) -> None:
        per_layer, layers = bytes_per_token_and_layer(model, dtype), model.num_hidden_layers
        self._given, self._forced = settings.micro_batch_tokens, settings.recompute
        self._room = max(
            1, int(free * _SHARE_OF_FREE_MEMORY / (per_layer * layers))
        )  # in tokens, with nothing recomputed
        self.budget = self._given or min(self._room, _MOST_TOKENS[device.type])
        per_token = key_value_numbers(model) * (dtype.itemsize + 8)  # with a copy and a gradient in float32
        self.longest_stem = max(0, int(free * _SHARE_FOR_A_STEM / per_token))

    def recomputes(self, tokens: int) -> bool:
        """Only an episode that is too long to fit has to pay for a second forward pass."""
        return tokens > self._room if self._forced is None else self._forced

    def shrink(self, largest_pass: int, longest_episode: int, held_a_stem: bool) -> None:
        """After running out of memory."""
        if largest_pass > longest_episode:
            self.budget = max(1, min(self.budget, largest_pass) // 2)
            logger.warning(f"Out of memory, so learner.micro_batch_tokens is now {self.budget}.")
        elif self._forced is None and longest_episode <= self._room:
            self._room = longest_episode * 3 // 4
            logger.warning(f"Out of memory, so passes of more than {self._room} tokens now recompute their layers.")
        elif held_a_stem:
            self.longest_stem = 0
            logger.warning("Out of memory, so each pass now computes its own prompt.")
        else:
            advice = "Set learner.recompute=true, lower" if self._forced is False else "Lower"
            raise EpisodeTooLong(
                f"Out of memory on one episode of {longest_episode} tokens. "
                f"{advice} rollout.max_tokens, rollout.max_new_tokens or sampler.cache_tokens, or use model.lora."
            )
