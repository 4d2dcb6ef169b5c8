"""A language model as the loop trains it."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from rlrollout.batches import Batch, Sampled
from rlrollout.config.scaling import Budget
from rlrollout.config.schema import Config
from rlrollout.curriculum.base import Curriculum
from rlrollout.envs.base import Environment
from rlrollout.envs.slots import all_or_none
from rlrollout.envs.tasks import TaskSets, prompt_key
from rlrollout.envs.transcripts import Transcript
from rlrollout.errors import InputError, WorkerLost
from rlrollout.model.chat import Chat
from rlrollout.model.source import weights_fingerprint
from rlrollout.orchestrator import warm_start
from rlrollout.orchestrator.collector import Collector
from rlrollout.orchestrator.crew import Crew, Member
from rlrollout.orchestrator.evaluation import play_held_out
from rlrollout.orchestrator.health import Health
from rlrollout.orchestrator.language_worker import LanguageWorker, play_on
from rlrollout.orchestrator.placement import Learners, Placement
from rlrollout.orchestrator.plan import ResumePoint
from rlrollout.orchestrator.progress import Progress
from rlrollout.orchestrator.proxy_parts import ProxyParts
from rlrollout.orchestrator.round_collector import RoundCollector
from rlrollout.orchestrator.rounds import Rounds
from rlrollout.orchestrator.source import Source
from rlrollout.orchestrator.trainee import Trainee, Trial
from rlrollout.rollout.prompts import check_prompts
from rlrollout.store.run_folder import RunFolder
from rlrollout.types import Episode, Group, Json, Sampling, Stream, Task

Row = str | Mapping[str, Any]


@dataclass
class Parts:
    environment: Environment
    tasks: TaskSets
    curriculum: Curriculum
    transcripts: list[Transcript]
    fingerprint: str
    chat: Chat
    learners: Learners
    crew: Crew[LanguageWorker]
    local: Placement | None  # unless Ray places them
    proxy: ProxyParts | None


class LanguageTrainee(Trainee[list[Group]]):
    def __init__(self, config: Config, parts: Parts, folder: RunFolder, progress: Progress) -> None:
        self._config, self._parts, self._progress = config, parts, progress
        self.crew, self.fingerprint, self.rate = parts.crew, parts.fingerprint, parts.learners.rate
        self.single_turn, self.serves_clients = parts.environment.single_turn, parts.proxy is not None
        self.health, self.holds_out = Health(config), bool(parts.tasks.held_out)
        self.source = self._make_source(folder)
        self._examples: list[Episode] = []
        self._requested = itertools.count()
        self._requested_rounds = defaultdict[bool, Rounds[LanguageWorker]](lambda: Rounds(self.crew))

    @property
    def version(self) -> int:
        return self._parts.learners.version

    async def prepare(self, resumed: ResumePoint | None) -> Iterable[str]:
        parts = self._parts
        self.model_fingerprint = now = await asyncio.to_thread(weights_fingerprint, self._config.model.name)
        if resumed and now and (resumed.state.get("model") or now) != now:
            raise InputError(
                f"Cannot resume: the weights of model.name, '{self._config.model.name}', have changed since the run "
                "began. Put the earlier ones back, or start a new run."
            )
        if added := parts.curriculum.added:
            await parts.environment.check_tasks(added)
        if self._config.warm_start.enabled and (not resumed or self._config.warm_start.rehearse):
            self._examples = await warm_start.gather_examples(
                self._config, parts.environment, parts.chat, parts.tasks.train, parts.transcripts, self._progress
            )
            self.needs_warm_start = bool(self._examples) and not resumed
        return itertools.chain(map(prompt_key, parts.curriculum.tasks), (each.key for each in parts.transcripts))

    async def warm_start(self) -> Json:
        figures = await warm_start.imitate(self._config, self._parts.learners, self._examples, self._progress)
        await self.publish()
        self.needs_warm_start = False
        return figures

    async def train(self, batch: list[Group], will_publish: bool) -> Json | None:
        # In their order, in which skills take turns.
        examples, each_step = self._examples, self._config.warm_start.rehearse if self._examples else 0
        rehearsed = [examples[(self.version * each_step + place) % len(examples)] for place in range(each_step)]
        if self._parts.local and will_publish:
            return await self._parts.local.train_and_publish(batch, rehearsed)
        return await self._parts.learners.train(batch, rehearsed)

    async def publish(self) -> None:
        await self.crew.publish(await self._parts.learners.weights(), self.version)

    async def probe_gap(self, batch: list[Group]) -> float | None:
        prompt_ids = batch[0].scored[0].turns[0].prompt_ids
        try:
            probe = await (await self.crew.least_busy()).call(LanguageWorker.probe, prompt_ids, self.version)
        except WorkerLost:
            return None
        return await self._parts.learners.gap(probe)

    async def play_held_out(self) -> list[Group]:
        groups = await play_held_out(self._config, self._play, self._parts.tasks.held_out, self._progress)
        for member in await self.crew.healthy():
            with suppress(WorkerLost):  # so that training is the same to the last bit without evals
                await member.call(LanguageWorker.forget_prefixes)
        return groups

    async def try_out(self, count: int) -> Trial[list[Group]]:
        async def play(group: Group) -> None:
            await self._play(group, Sampling(Stream.TRAINING, rollout.temperature, rollout.max_new_tokens))
            self._progress.done += len(group.episodes)

        rollout, curriculum, began = self._config.rollout, self._parts.curriculum, time.monotonic()
        groups = [Group.of(n, curriculum.tasks[curriculum.next_task()], rollout.group_size) for n in range(count)]
        self._progress.begin("playing", count * rollout.group_size)
        await all_or_none(map(play, groups))
        useful, size = [group for group in groups if group.teaches(self._config.distils)], rollout.groups_per_step
        played_in_a_step = min(size * count / max(1, len(useful)), size + rollout.refills)
        seconds = (time.monotonic() - began) / count * played_in_a_step
        trained_in_a_step, batch = max(1, played_in_a_step * len(useful) / count), useful[:size]
        return Trial(groups, len(useful), batch or None, trained_in_a_step / max(1, len(batch)), seconds)

    def save(self, folder: Path) -> None:
        self._parts.learners.save(folder)
        self._parts.chat.save(folder)

    async def check_new_tasks(self, rows: list[Row]) -> list[Task]:
        parts = self._parts
        if parts.proxy:
            raise InputError("A proxy learns from its clients' conversations, and takes no tasks.")
        tasks = parts.environment.make_tasks("added task", rows, len(parts.curriculum.added) + 1)
        held_out = await asyncio.to_thread(lambda: set(map(prompt_key, parts.tasks.held_out)))
        if leaked := next((task for task in tasks if prompt_key(task) in held_out), None):
            raise InputError(f"{leaked.id}: its prompt is held out for evaluation, so it cannot be trained on.")
        await parts.environment.check_tasks(tasks)
        await asyncio.to_thread(check_prompts, parts.chat, tasks)
        return tasks

    def add_tasks(self, tasks: list[Task]) -> None:
        self._parts.curriculum.add(tasks)

    async def rollout(self, rows: list[Row], samples: int, temperature: float | None) -> list[Episode]:
        environment, rollout = self._parts.environment, self._config.rollout
        tasks, scored = environment.make_tasks("prompt", rows), [isinstance(row, Mapping) for row in rows]
        await environment.check_tasks([task for task, is_row in zip(tasks, scored, strict=True) if is_row])
        groups = [Group.of(next(self._requested), task, samples) for task in tasks]
        temperature = rollout.temperature if temperature is None else temperature
        sampling = Sampling(Stream.REQUESTED, temperature, rollout.max_new_tokens)
        await all_or_none(self._play(group, sampling, is_row) for group, is_row in zip(groups, scored, strict=True))
        return [episode for group in groups for episode in group.episodes]

    async def sample(self, budget: Budget) -> Sampled:
        config, tasks = self._config, self._parts.curriculum.tasks
        if self._parts.proxy:
            raise InputError("A proxy's clients drive its sampling. For replies to prompts, use rollout.")
        rollout = config.rollout
        sampling = Sampling(Stream.REQUESTED, rollout.temperature, rollout.max_new_tokens, budget.random_actions)

        async def play_fragment(member: Member[LanguageWorker], workers: int) -> Batch:
            ids = [next(self._requested) for _ in range(rollout.groups_per_step)]
            groups = [Group.of(n, Random(f"{config.run.seed}/{n}").choice(tasks), rollout.group_size) for n in ids]
            await all_or_none(play_on(member, group, sampling, self._trainer_state()) for group in groups)
            return Batch.of_groups(groups)

        (rounds := self._requested_rounds[budget.random_actions]).forget_older_than(rollout.max_staleness)
        return await rounds.sample(budget, play_fragment)

    async def _play(self, group: Group, sampling: Sampling, scored: bool = True) -> None:
        await play_on(await self.crew.least_busy(), group, sampling, self._trainer_state(), scored)

    def _trainer_state(self) -> Json:
        return {"global_step": self._progress.step, "epoch": self._parts.curriculum.epochs}

    def _make_source(self, folder: RunFolder) -> Source[list[Group]]:
        config, parts, shared = self._config, self._parts, (self.health, self._progress)
        if parts.proxy and parts.local:
            from rlrollout.orchestrator.proxy_source import ProxySource

            return ProxySource(config, parts.proxy, parts.chat, parts.local, folder, *shared)
        rollout, local = config.rollout, parts.local
        sampling = Sampling(Stream.TRAINING, rollout.temperature, rollout.max_new_tokens, rollout.random_actions)
        common = (config, parts.curriculum, lambda group: self._play(group, sampling), *shared)
        if rollout.steps:
            return RoundCollector(
                Rounds(self.crew),
                lambda member, group: play_on(member, group, sampling, self._trainer_state()),
                *common,
                None,
            )
        if local is None or config.backend.kind != "local":
            return Collector(*common, lambda: 0.0)  # the sampler takes none of the learner's device
        return Collector(*common, (lambda: self.crew.busy_seconds) if local.overlapped else None)
