"""Trains small actors and their critics, for `env.kind: gymnasium`."""

import math
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

from rlrollout.batches import Batch, standardize
from rlrollout.config.schema import Config
from rlrollout.learner.losses import LOSSES, Tokens
from rlrollout.learner.optimizer import MasterOptimizer, scheduled_share
from rlrollout.learner.small_network import ActorCritic
from rlrollout.model.small_network import Weights, read_weights, write_weights
from rlrollout.types import Json

_DEFAULT_RATE = 1e-3
_WIDEST_ON_ONE_CORE = 128  # further cores cost such a network more than they give
_TRAINED_FIELDS = ("observations", "actions", "logprobs", "advantages", "returns")


class ControlLearner:
    def __init__(self, config: Config, weights: Weights) -> None:
        self.version, self.rate = 0, config.learner.lr or _DEFAULT_RATE
        self._config, self._loss = config, LOSSES[config.learner.loss]
        self._limits = self._loss.limits(config.learner)
        self.networks = {policy: ActorCritic(layers) for policy, layers in weights.items()}
        flats = {f"policy {number}": network.flat for number, network in enumerate(self.networks.values())}
        self.optimizer = MasterOptimizer(flats, torch.float32, config.learner)
        torch.get_num_threads()  # makes torch set this thread's count now, and not over the limit below
        self._limit = threadpool_limits(1 if max(config.control.hidden, default=0) <= _WIDEST_ON_ONE_CORE else None)

    def close(self) -> None:
        self._limit.restore_original_limits()

    def weights(self) -> Weights:
        return {policy: network.layers() for policy, network in self.networks.items()}

    def train(self, batch: Batch) -> Json | None:
        """None means that no gradient was finite, and nothing changed."""
        config, updates, gaps, entropies = self._config, list[tuple[float, ...]](), [], []
        rate = self.rate * scheduled_share(config.learner, self.version + 1, config.run.steps)
        chance = np.random.default_rng((config.run.seed, self.version))
        for policy, columns in standardize(batch, config.control.standardize).policies.items():
            network, fields = self.networks[policy], [torch.tensor(columns[name]) for name in _TRAINED_FIELDS]
            with torch.no_grad():
                logprobs, _, entropy = network.judge(fields[0], fields[1], with_entropy=True)
            gaps += abs(logprobs.numpy() - columns["logprobs"])[columns["versions"] == self.version].tolist()
            entropies.append(float(entropy or 0))
            for minibatch in self._minibatches(fields, chance):
                figures = self._update(network, rate, *minibatch)
                if not math.isfinite(figures[0]):
                    break
                updates.append(figures)
        if not updates:
            return None
        self.version += 1
        means = dict(zip(("grad_norm", "loss", "value_loss"), map(fmean, zip(*updates, strict=True)), strict=True))
        gap = fmean(gaps) if gaps else None
        return means | {"entropy": fmean(entropies), "logprob_gap": gap, "lr": rate, "updates": len(updates)}

    def save(self, folder: Path) -> None:
        write_weights(self.weights(), folder)
        self.optimizer.save(folder)

    def restore(self, folder: Path, version: int) -> None:
        for policy, layers in read_weights(folder, self.weights()).items():
            self.networks[policy].load(layers)
        self.optimizer.restore(folder)
        self.version = version

    def _minibatches(self, fields: list[Tensor], chance: np.random.Generator) -> Iterator[list[Tensor]]:
        """Of nearly equal sizes, so that no update rests on a few leftover steps."""
        rows = len(fields[0])
        count = max(1, round(rows / self._config.control.minibatch_steps))
        for _ in range(self._config.learner.epochs):
            if count == 1:
                yield fields
                continue
            for chosen in torch.from_numpy(chance.permutation(rows)).tensor_split(count):
                yield [field.index_select(0, chosen) for field in fields]

    def _update(self, network: ActorCritic, rate: float, *fields: Tensor) -> tuple[float, ...]:
        (observations, actions, sampled, advantages, returns), control = fields, self._config.control
        logprobs, values, entropy = network.judge(observations, actions, with_entropy=control.entropy_coef > 0)
        steps = Tokens(logprobs, sampled, sampled, advantages, actions)  # the losses allowed here read no episodes
        gain, value_loss = self._loss.objective(steps, self._limits).mean(), nn.functional.mse_loss(values, returns)
        worth = gain.sub(value_loss, alpha=control.value_coef)
        self.optimizer.backward(-(worth if entropy is None else worth.add(entropy, alpha=control.entropy_coef)))
        return self.optimizer.update(rate), -gain.item(), value_loss.item()
