"""A frozen model whose view of the sampled tokens the policy learns to share."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor

from rlrollout.config.environments import ProxyConfig
from rlrollout.config.schema import Config
from rlrollout.learner.packing import PackedTree, Sample
from rlrollout.model.network import Network
from rlrollout.types import Episode

logger = logging.getLogger(__name__)


class Lesson(NamedTuple):
    """For some of a micro-batch's sampled tokens."""

    taught: Tensor  # which, as a mask over all of them
    logprobs: Tensor  # the teacher's: of the sampled token, or of its row of `tokens`
    tokens: Tensor | None = None  # the teacher's likeliest, with a row for every sampled token


class Teacher:
    def __init__(self, network: Network, student: Network, config: Config) -> None:
        self._network, self._temperature, self._top_k = network, config.rollout.temperature, config.distill.top_k
        self._needs_hint = isinstance(config.env, ProxyConfig)
        # Models with one tokenizer may pad its table to different sizes.
        self._vocabulary = min(len(network.head.weight), len(student.head.weight))
        self._warned = False

    @torch.no_grad()
    def teach(self, episodes: list[Episode]) -> Lesson | None:
        samples = [Sample.of(episode, for_teacher=True) for episode in episodes]
        wanted = list(map(self._can_teach, episodes, samples))
        if not any(wanted):
            return None
        tree = PackedTree([sample for sample, keep in zip(samples, wanted, strict=True) if keep], self._network)
        lengths = torch.tensor([len(sample.positions) for sample in samples])
        taught = torch.tensor(wanted).repeat_interleave(lengths).to(self._network.device)
        if not self._top_k:
            return Lesson(taught, tree.logprobs(self._network, self._temperature))
        tokens, logprobs = tree.likeliest(self._top_k, self._vocabulary, self._network, self._temperature)
        return Lesson(taught, logprobs, tokens.new_zeros(len(taught), tokens.shape[1]).index_put_((taught,), tokens))

    def _can_teach(self, episode: Episode, sample: Sample) -> bool:
        if self._needs_hint and episode.turns[0].teacher_prompt_ids is None:
            return False
        fits = len(sample.inputs) <= self._network.module.config.max_position_embeddings
        if not fits and not self._warned:
            self._warned = True
            logger.warning("Episodes longer than the teacher's context are not taught. Set rollout.max_tokens.")
        return fits and max(sample.tokens) < self._vocabulary
