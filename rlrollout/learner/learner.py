"""Trains the policy on one batch of groups at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from rlrollout.config.schema import Config
from rlrollout.learner.advantages import draw_corrections, token_advantages
from rlrollout.learner.losses import LOSSES, Tokens, binned_kl, kl_estimate
from rlrollout.learner.memory import MemoryPlan
from rlrollout.learner.optimizer import MasterOptimizer, default_rate, scheduled_share
from rlrollout.learner.packing import PackedTree, Sample, computed_tokens
from rlrollout.learner.passes import Passes
from rlrollout.learner.teacher import Lesson, Teacher
from rlrollout.learner.team import ALONE, Team
from rlrollout.model.device import free_bytes
from rlrollout.model.loading import cast_weights, load_module, load_policy, restore_weights, save_weights
from rlrollout.model.network import Network
from rlrollout.model.source import naming
from rlrollout.types import Episode, Group, Json

REHEARSAL_WEIGHT = 0.3  # enough to hold a skill against drift; a mastered example adds almost no gradient


@dataclass
class MicroBatch:
    """A packed tree, and a value for each of its sampled tokens."""

    tree: PackedTree
    sampled: Tensor
    advantages: Tensor
    episodes: Tensor
    weights: Tensor
    fresh: Tensor  # the whole context was sampled by the weights being trained
    corrections: Tensor  # for a client's temperature and top-p; `advantages` include them
    lesson: Lesson | None
    spare: bool  # it only keeps this learner in step with the others, and counts for nothing
    old: Tensor | None = None
    reference: Tensor | None = None


class Learner:
    def __init__(self, config: Config, device: torch.device, dtype: torch.dtype, team: Team = ALONE) -> None:
        self.version = 0
        self._team, self._dtype = team, dtype
        self._config, self._loss = config, LOSSES[config.learner.loss]
        model = config.model
        module = load_policy(model, dtype if model.lora else torch.float32, config.run.seed)
        adapter = module.num_parameters(only_trainable=True) if model.lora else 0
        self.rate = config.learner.lr or default_rate(module.num_parameters() - adapter, model.lora is not None)
        if team.size == 1:
            self.network = Network(module.to(device), model.may_round)
            self.optimizer = MasterOptimizer(self.network.trainable(), dtype, config.learner)
        else:
            from rlrollout.learner.sharding import TeamOptimizer, shard_layers

            if config.ray.shard:
                shard_layers(module, device, dtype, team)
            self.network = Network(module.to(device), model.may_round)
            self.optimizer = TeamOptimizer(self.network.trainable(), dtype, config.learner, team)
        cast_weights(module, dtype)
        self._reference = self.network.snapshot() if config.learner.kl_coef else None
        self._teacher = None
        if config.distils:
            name = config.distill.teacher
            with naming("distill.teacher"):
                frozen = (
                    Network(load_module(name, dtype).to(device), model.may_round) if name else self.network.snapshot()
                )
            self._teacher = Teacher(frozen, self.network, config)
        to_come = (4 + dtype.itemsize) * sum(map(torch.numel, self.optimizer.masters.values()))  # gradients, sampler
        if model.lora and device.type == "cpu":  # the sampler may lay out a copy of the frozen weights too
            to_come += dtype.itemsize * module.num_parameters()
        self.memory = MemoryPlan(config.learner, module.config, dtype, device, free_bytes(device) - to_come)
        self._passes = Passes(self.network, self.optimizer, self.memory, team, team.size > 1 and config.ray.shard)

    def train(self, groups: list[Group], rehearsed: Sequence[Episode] = ()) -> Json | None:
        """One step, and its metrics. None means that the gradient was not finite, and nothing changed."""
        config = self._config.learner
        rate = self.rate * scheduled_share(config, self.version + 1, self._config.run.steps)
        batches: list[MicroBatch] = []

        def first_pass() -> dict[str, float]:
            batches[:] = self.pack(groups)
            metrics = self.backward(batches)
            return metrics | ({"rehearsal_loss": self._imitation(examples, REHEARSAL_WEIGHT)} if examples else {})

        examples, epochs = list(map(Sample.of, rehearsed)), []
        samples = [*examples, *(Sample.of(episode) for group in groups for episode in group.scored)]
        for epoch_number in range(config.epochs):
            metrics = self.backward(batches) if epoch_number else self._passes.within_memory(first_pass, samples)
            metrics["grad_norm"] = self.optimizer.update(rate)
            if not math.isfinite(metrics["grad_norm"]):
                break
            epochs.append(metrics)
        if not epochs:
            return None
        self.version += 1
        gaps = torch.cat([(b.old - b.sampled)[b.fresh].abs() for b in batches if b.old is not None])
        own = [batch for batch in batches if not batch.spare]
        trained, packed = sum(len(batch.sampled) for batch in own), computed_tokens([batch.tree for batch in own])
        gap = self._team.total({"sum": float(gaps.sum()), "count": len(gaps)})
        return {
            **{key: fmean(epoch[key] for epoch in epochs if key in epoch) for key in epochs[0]},
            "logprob_gap": gap["sum"] / gap["count"] if gap["count"] else None,
            "lr": rate,
            "updates": len(epochs),
            **self._team.total({"tokens_trained": trained, "tokens_packed": packed}),
        }

    def imitate(self, episodes: list[Episode], rate: float) -> float | None:
        """One supervised update on the episodes' replies. Returns the loss, or None if the gradient was not finite."""
        samples = [Sample.of(episode) for episode in episodes]

        def gather_gradient() -> float:
            self.optimizer.begin()
            return self._imitation(samples, 1.0)

        total = self._passes.within_memory(gather_gradient, samples)
        return total if math.isfinite(self.optimizer.update(rate)) else None

    def start_afresh(self) -> None:
        """The present weights become the starting model: the optimiser forgets, and KL is measured from them."""
        self.optimizer.forget()
        self._reference = self.network.snapshot() if self._reference else None

    def pack(self, groups: list[Group]) -> list[MicroBatch]:
        rollout, config = self._config.rollout, self._config.learner
        episodes = [episode for group in groups for episode in group.scored]
        gains = token_advantages(groups, self._config, config.advantage_scale or self._loss.advantage_scale)
        samples = [Sample.of(episode) for episode in episodes]
        lengths = [len(sample.positions) for sample in samples]
        weights = self._loss.episode_weights(lengths, rollout.max_new_tokens)
        fresh = [episode.policy_version == self.version for episode in episodes]

        def micro_batch(share: list[int], tree: PackedTree) -> MicroBatch:
            indices = share or [0]
            owners = torch.repeat_interleave(self._tensor([lengths[index] for index in indices]))
            own = [episodes[index] for index in indices]
            corrections = self._tensor([each for one in own for each in draw_corrections(one, config.max_ratio)])
            return MicroBatch(
                tree=tree,
                sampled=self._tensor([logprob for index in indices for logprob in samples[index].logprobs]),
                advantages=self._tensor([gain for index in indices for gain in gains[index]]) * corrections,
                episodes=owners,
                weights=self._tensor(weights)[indices][owners] * bool(share),
                fresh=self._tensor(fresh)[indices][owners] & bool(share),
                corrections=corrections,
                lesson=self._teacher.teach(own) if self._teacher and share else None,
                spare=not share,
            )

        return [micro_batch(*each) for each in self._passes.pack(samples)]

    def backward(self, batches: list[MicroBatch]) -> dict[str, float]:
        """Leaves the whole batch's gradient with the optimiser."""
        self.optimizer.begin()
        for batch in batches:
            if self._reference and batch.reference is None:
                batch.reference = self._score(batch.tree, self._reference)
        trees, masks = [batch.tree for batch in batches], self._batch_masks(batches)
        passes = self._passes.run(trees, lambda index: self._add_gradient(batches[index], masks[index]))
        sums = self._team.total({key: sum(each[key] for each in passes) for key in passes[0]})
        totals = {"loss": sums["loss"]} | ({"kl": sums["kl"] / sums["tokens"]} if self._reference else {})
        if sums["taught"]:
            totals |= {"teacher_kl": sums["teacher_kl"] / sums["taught"], "tokens_taught": sums["taught"]}
        return totals

    def gap(self, episode: Episode) -> float:
        """The mean absolute difference between this learner's log-probs and those that the episode records."""
        sample = Sample.of(episode)
        logprobs = self._score(PackedTree([sample], self.network), self.network)
        return float((logprobs - self._tensor(sample.logprobs)).abs().mean())

    def weights(self) -> dict[str, Tensor]:
        """What a sampler needs. In a team, the first learner's are whole."""
        return {name: weight.to(self._dtype) for name, weight in self._whole_masters().items()}

    def save_for_sampling(self, folder: Path) -> None:
        save_weights(self.network.module, {name: each.data for name, each in self.network.trainable().items()}, folder)

    def save(self, folder: Path) -> None:
        """The same files from any number of learners. The first writes them."""
        masters, writes = self._whole_masters(), self._team.rank == 0
        if writes:
            save_weights(self.network.module, masters, folder)
        self.optimizer.save(folder if writes else None)

    def restore(self, folder: Path, version: int) -> None:
        restore_weights(self.optimizer.masters, folder, self.optimizer.part)
        self.optimizer.refresh_working_copies()
        self.optimizer.restore(folder)
        self.version = version

    def _add_gradient(self, batch: MicroBatch, mask: Tensor | float) -> dict[str, float]:
        config, temperature = self._config.learner, self._config.rollout.temperature
        if batch.lesson and batch.lesson.tokens is not None:
            logprobs, others = batch.tree.logprobs_beside(batch.lesson.tokens, self.network, temperature)
        else:
            logprobs, others = batch.tree.logprobs(self.network, temperature), None
        if batch.old is None:
            batch.old = logprobs.detach()
        gain, added, teacher_kl = self._distil(batch, others) if batch.lesson else (0.0, 0.0, batch.old[:0])
        tokens = Tokens(logprobs, batch.sampled, batch.old, batch.advantages + gain, batch.episodes)
        objective, counted = self._loss.objective(tokens, self._loss.limits(config)) * mask + added, batch.old[:0]
        if batch.reference is not None:
            kl = kl_estimate(logprobs, batch.reference)
            objective, counted = objective - config.kl_coef * kl, counted if batch.spare else kl.detach()
        loss = -(objective * batch.weights).sum()
        self.optimizer.backward(loss)
        sums = {"loss": loss.detach(), "kl": counted.sum(), "teacher_kl": teacher_kl.sum()}
        return {key: float(total) for key, total in sums.items()} | {"tokens": len(counted), "taught": len(teacher_kl)}

    def _imitation(self, samples: list[Sample], weight: float) -> float:
        """Adds to the gradient, and returns the mean loss of a token."""
        tokens, packed = sum(len(sample.positions) for sample in samples), self._passes.pack(samples)

        def add_gradient(index: int) -> float:
            share, tree = packed[index]
            loss = -tree.logprobs(self.network, 1.0).sum() * bool(share) / tokens
            self.optimizer.backward(weight * loss)
            return float(loss.detach())

        return sum(self._team.gather(sum(self._passes.run([tree for _, tree in packed], add_gradient))))

    def _whole_masters(self) -> dict[str, Tensor]:
        return {name: self.optimizer.whole(name, master) for name, master in self.optimizer.masters.items()}

    def _distil(self, batch: MicroBatch, others: Tensor | None) -> tuple[Tensor, Tensor | float, Tensor]:
        """What the teacher adds to each token's advantage and to its objective, and the KL where it taught."""
        assert batch.lesson and batch.old is not None
        lesson, weight, nothing = batch.lesson, self._config.distill.weight, torch.zeros_like(batch.old)
        if others is None:
            kl = batch.old[lesson.taught] - lesson.logprobs
            return nothing.masked_scatter(lesson.taught, -weight * kl) * batch.corrections, 0.0, kl
        kl = binned_kl(others[lesson.taught], lesson.logprobs)
        return nothing, nothing.masked_scatter(lesson.taught, -weight * kl), kl.detach()

    def _batch_masks(self, batches: list[MicroBatch]) -> list[Tensor | float]:
        if self._loss.batch_mask is None:
            return [1.0] * len(batches)
        # The mask ranks the tokens of the whole batch, which takes a forward pass of its own.
        log_ratios = torch.cat([self._score(batch.tree, self.network) - batch.sampled for batch in batches])
        gains = torch.cat([batch.advantages * (not batch.spare) for batch in batches])
        shares = self._team.gather(torch.stack([log_ratios, gains]).cpu())
        log_ratios, gains = torch.cat(shares, 1).to(self.network.device)
        mask = self._loss.batch_mask(log_ratios, gains, self._config.learner.m2_budget)
        own = mask.split([share.shape[1] for share in shares])[self._team.rank]
        return list(own.split([len(batch.sampled) for batch in batches]))

    @torch.no_grad()
    def _score(self, tree: PackedTree, network: Network) -> Tensor:
        return tree.logprobs(network, self._config.rollout.temperature)

    def _tensor(self, values: list[float] | list[int] | list[bool]) -> Tensor:
        return torch.tensor(values, device=self.network.device)
