"""Trains an adapter on Tinker, with our own losses.

A forward pass there gives log-probs, from which the loss and its slope for each token follow here. A second pass, of
importance sampling at a ratio of 1 and with the slopes as advantages, has exactly that loss's gradient.
"""

import asyncio
import math
import secrets
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import tinker
import torch
from torch import Tensor
from transformers import AutoConfig

from rlrollout.backends.tinker_service import Service, saved_in
from rlrollout.config.schema import Config
from rlrollout.errors import RunError
from rlrollout.learner.advantages import draw_corrections, token_advantages
from rlrollout.learner.learner import REHEARSAL_WEIGHT
from rlrollout.learner.losses import LOSSES, Tokens, kl_estimate
from rlrollout.learner.optimizer import scheduled_share
from rlrollout.learner.packing import Sample
from rlrollout.model.source import TINKER_FILE
from rlrollout.store.checkpoints import Checkpoint
from rlrollout.store.files import to_line
from rlrollout.types import Episode, Group, Json

_DEFAULT_RANK, _DEFAULT_RATE = 32, 4e-5


class TinkerLearner:
    def __init__(self, config: Config, service: Service) -> None:
        self.version, self.rate = 0, config.learner.lr or _DEFAULT_RATE
        self._config, self._service, self._loss = config, service, LOSSES[config.learner.loss]
        self._loop, self._in_doubt = asyncio.get_running_loop(), False
        self._reference_path: str | None = service.start.get("sampler")
        self._client: Any = None
        self._reference: Any = None
        self._teacher: Any = None

    async def start(self, checkpoint: Checkpoint | None) -> None:
        config, service, lora = self._config, self._service, self._config.model.lora
        if checkpoint:
            saved, self.version = saved_in(checkpoint.path), checkpoint.step
            service.spent, self._reference_path = saved["tokens_spent"], saved["reference"]
            resume = service.client.create_training_client_from_state_with_optimizer
            self._client = await service.ask("resuming", lambda: resume(saved["state"]))
        elif service.start:
            await self._load_weights_alone(service.start["state"])
        else:
            settings = {"rank": lora.rank if lora else _DEFAULT_RANK, "seed": config.run.seed % 2**31}
            create = service.client.create_lora_training_client
            self._client = await service.ask("starting", lambda: create(service.base_model, **settings))
        if config.learner.kl_coef:
            self._reference = await service.sampling_client(self._reference_path)
        if config.distils:
            name = config.distill.teacher
            own = saved_in(name) if name else service.start
            self._teacher = await service.sampling_client(own.get("sampler"), name)

    async def train(self, groups: list[Group], rehearsed: Sequence[Episode] = ()) -> Json | None:
        config, settings = self._config, self._config.learner
        episodes = [episode for group in groups for episode in group.scored]
        samples, examples = list(map(Sample.of, episodes)), list(map(Sample.of, rehearsed))
        lengths, rate = [len(sample.positions) for sample in samples], self._rate()
        self._pay_for(samples * 2 * settings.epochs + examples * 2)  # at once, so that no step stops half-way
        owners = torch.repeat_interleave(torch.tensor(lengths))
        weights = torch.tensor(self._loss.episode_weights(lengths, config.rollout.max_new_tokens))[owners]
        gains = _flat(token_advantages(groups, config, settings.advantage_scale or self._loss.advantage_scale))
        corrections = _flat([draw_corrections(episode, settings.max_ratio) for episode in episodes])
        sampled, old = _flat([sample.logprobs for sample in samples]), await self._forward(samples)
        metrics: Json = {"tokens_trained": len(old), "tokens_packed": sum(len(sample.inputs) for sample in samples)}
        if self._teacher:
            taught, kl = await self._teach(episodes, old.split(lengths))
            gains = gains - config.distill.weight * kl
            metrics |= {"teacher_kl": float(kl.sum()) / taught, "tokens_taught": taught} if taught else {}
        reference = _flat(await self._score(self._reference, samples)) if self._reference else None
        updates: list[Json] = []
        for epoch in range(settings.epochs):
            logprobs = (await self._forward(samples) if epoch else old.clone()).requires_grad_()
            tokens = Tokens(logprobs, sampled, old, gains * corrections, owners)
            objective, figures = self._loss.objective(tokens, self._loss.limits(settings)), {}
            if self._loss.batch_mask:
                objective = objective * self._loss.batch_mask(old - sampled, tokens.advantages, settings.m2_budget)
            if reference is not None:
                objective = objective - settings.kl_coef * (kl := kl_estimate(logprobs, reference))
                figures["kl"] = float(kl.detach().mean())
            (slopes,) = torch.autograd.grad(total := (objective * weights).sum(), logprobs)
            if not slopes.isfinite().all():
                break
            await self._backward(samples, logprobs.detach(), slopes)
            if examples and not epoch:
                figures["rehearsal_loss"] = await self._imitation(examples, REHEARSAL_WEIGHT)
            updates.append(figures | {"loss": -float(total.detach()), "grad_norm": await self._update(rate)})
        if not updates:
            return None
        gaps = (old - sampled)[torch.tensor([episode.policy_version == self.version for episode in episodes])[owners]]
        self.version, self._in_doubt = self.version + 1, False
        for key in updates[0]:
            known = [each[key] for each in updates if each.get(key) is not None]
            metrics[key] = fmean(known) if known else None
        gap = float(gaps.abs().mean()) if len(gaps) else None
        return metrics | {"logprob_gap": gap, "lr": rate, "updates": len(updates), "tokens_spent": self._service.spent}

    async def imitate(self, episodes: list[Episode], rate: float) -> float | None:
        self._pay_for((examples := list(map(Sample.of, episodes))) * 2)
        loss = await self._imitation(examples, 1.0)
        await self._update(rate)
        self._in_doubt = False
        return loss if math.isfinite(loss) else None

    async def start_afresh(self) -> None:
        saved = await self._save_on_service()
        await self._load_weights_alone(saved["state"])
        self._reference_path = saved["sampler"]
        if self._reference:
            self._reference = await self._service.sampling_client(self._reference_path)

    async def gap(self, episode: Episode) -> float:
        self._pay_for([sample := Sample.of(episode)])
        return float((await self._forward([sample]) - torch.tensor(sample.logprobs)).abs().mean())

    async def weights(self) -> Any:
        return await self._service.ask("refreshing the sampler", self._client.save_weights_and_get_sampling_client)

    def save(self, folder: Path) -> None:
        if self._in_doubt:
            raise RunError("Tinker may have applied a step that the run has not counted, so its state is not saved.")
        saved = asyncio.run_coroutine_threadsafe(self._save_on_service(), self._loop).result()
        saved |= {"base_model": self._service.base_model, "reference": self._reference_path}
        (folder / TINKER_FILE).write_text(to_line(saved | {"tokens_spent": self._service.spent}), encoding="utf-8")
        AutoConfig.from_pretrained(self._config.model.name).save_pretrained(folder)

    def _pay_for(self, passes: list[Sample]) -> None:
        self._service.spend(sum(len(sample.inputs) for sample in passes))

    def _rate(self) -> float:
        return self.rate * scheduled_share(self._config.learner, self.version + 1, self._config.run.steps)

    async def _load_weights_alone(self, path: str) -> None:
        load = self._service.client.create_training_client_from_state
        self._client = await self._service.ask("loading weights", lambda: load(path))

    async def _save_on_service(self) -> Json:
        name, client = f"step-{self.version:06d}-{secrets.token_hex(4)}", self._client
        state = await self._service.ask("saving", lambda: client.save_state(name))
        sampler = await self._service.ask("saving", lambda: client.save_weights_for_sampler(name))
        return {"state": state.path, "sampler": sampler.path}

    async def _forward(self, samples: list[Sample]) -> Tensor:
        data = [_datum(sample, weights=[1.0] * len(sample.positions)) for sample in samples]
        answer = await self._service.ask("a forward pass", lambda: self._client.forward(data, "cross_entropy"))
        rows = (output["logprobs"].tolist() for output in answer.loss_fn_outputs)
        return _flat([[row[place - 1] for place in each.positions] for row, each in zip(rows, samples, strict=True)])

    async def _backward(self, samples: list[Sample], logprobs: Tensor, slopes: Tensor) -> None:
        lengths, send = [len(sample.positions) for sample in samples], self._client.forward_backward
        rows = zip(samples, logprobs.split(lengths), slopes.split(lengths), strict=True)
        data = [_datum(sample, logprobs=own.tolist(), advantages=slope.tolist()) for sample, own, slope in rows]
        await self._service.ask("a backward pass", lambda: send(data, "importance_sampling"))

    async def _imitation(self, samples: list[Sample], weight: float) -> float:
        logprobs = await self._forward(samples)
        await self._backward(samples, logprobs, torch.full_like(logprobs, weight / len(logprobs)))
        return -float(logprobs.mean())

    async def _update(self, rate: float) -> float | None:
        """Returns the gradient's norm, if the service tells it."""
        settings = self._config.learner
        adam = tinker.AdamParams(
            learning_rate=rate,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            eps=1e-8,
            weight_decay=settings.weight_decay,
            grad_clip_norm=settings.max_grad_norm,
        )
        self._in_doubt = True  # until the step is counted
        answer = await self._service.ask("an optimiser step", lambda: self._client.optim_step(adam))
        return next(
            (value for name, value in (answer.metrics or {}).items() if "grad" in name and "norm" in name), None
        )

    async def _score(self, client: Any, samples: list[Sample]) -> list[list[float]]:
        rows = await asyncio.gather(*(self._service.logprobs(client, sample.tokens) for sample in samples))
        return [[row[at - len(each.tokens)] for at in each.positions] for row, each in zip(rows, samples, strict=True)]

    async def _teach(self, episodes: list[Episode], own: Sequence[Tensor]) -> tuple[int, Tensor]:
        """How many tokens the teacher saw, and for each token its log-prob under the policy less the teacher's."""
        needs_hint = self._config.env.kind == "proxy"
        seen = [n for n, episode in enumerate(episodes) if episode.turns[0].teacher_prompt_ids or not needs_hint]
        rows = await self._score(self._teacher, [Sample.of(episodes[n], for_teacher=True) for n in seen])
        theirs = dict(zip(seen, map(torch.tensor, rows), strict=True))
        return sum(map(len, rows)), torch.cat([each - theirs.get(n, each) for n, each in enumerate(own)])


def _flat(rows: list[list[float]]) -> Tensor:
    return torch.tensor([value for row in rows for value in row], dtype=torch.float32)


def _datum(sample: Sample, **at_sampled_tokens: list[float]) -> Any:
    """Tinker predicts `target_tokens[i]` from the inputs up to i. A column is 0 where no token was sampled."""
    inputs, columns = sample.inputs, {name: [0.0] * len(sample.inputs) for name in at_sampled_tokens}
    for name, values in at_sampled_tokens.items():
        for place, value in zip(sample.positions, values, strict=True):
            columns[name][place - 1] = value
    fields: Any = {"target_tokens": sample.tokens[1 : len(inputs) + 1], **columns}
    return tinker.Datum(tinker.ModelInput.from_ints(inputs), fields)
