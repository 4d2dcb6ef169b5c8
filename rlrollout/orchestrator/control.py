"""Small networks on Gymnasium and PettingZoo environments, as the loop trains them and as `eval` scores them."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AsyncExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Self

from rlrollout.batches import Batch, Sampled
from rlrollout.config.environments import GymnasiumConfig
from rlrollout.config.scaling import Budget
from rlrollout.config.schema import Config
from rlrollout.envs.control.games import Games
from rlrollout.envs.slots import all_or_none
from rlrollout.errors import RunError, WorkerLost
from rlrollout.model.small_network import Weights, starting_weights
from rlrollout.orchestrator.background import DaemonThread
from rlrollout.orchestrator.control_source import ControlRounds, ControlSource
from rlrollout.orchestrator.control_worker import ControlWorker
from rlrollout.orchestrator.crew import Crew, LocalCrew, Member
from rlrollout.orchestrator.health import Health
from rlrollout.orchestrator.plan import ResumePoint
from rlrollout.orchestrator.progress import Progress
from rlrollout.orchestrator.trainee import Trainee, Trial
from rlrollout.types import HELD_OUT_SEEDS, ControlEpisode, Episode, Group, Json, Stream, Task

if TYPE_CHECKING:
    from rlrollout.learner.actor_critic import ControlLearner


async def check_control(config: Config) -> tuple[Games, Weights]:
    assert isinstance(config.env, GymnasiumConfig)
    games = await asyncio.to_thread(Games, config.env, config.control.policies)
    return games, await asyncio.to_thread(starting_weights, config, games.shapes)


def fingerprint(games: Games) -> str:
    return repr((games.name, sorted((policy, *shape) for policy, shape in games.shapes.items())))


async def play_held_out(config: Config, crew: Crew[ControlWorker], progress: Progress) -> list[Group]:
    """A task is a seed that training never draws."""
    samples, temperature = config.eval.samples, config.eval.temperature_or(1.0)
    seeds = [HELD_OUT_SEEDS + number for number in range(config.eval.tasks) for _ in range(samples)]
    progress.begin("evaluating", len(seeds))

    async def play_share(member: Member[ControlWorker], own: list[int]) -> list[Episode]:
        try:
            episodes = await asyncio.wait_for(
                member.call(ControlWorker.play, own, temperature), config.rollout.deadline
            )
        except TimeoutError:
            raise RunError(f"An eval did not end within rollout.deadline={config.rollout.deadline:g} s.") from None
        except WorkerLost as error:
            episodes = [ControlEpisode(f"seed {seed}", 0, 0, status="failed", reason=str(error)) for seed in own]
        progress.done += len(own)
        return episodes

    members, by_task = (await crew.healthy())[: len(seeds)], defaultdict(list)
    for share in await all_or_none(play_share(each, seeds[n :: len(members)]) for n, each in enumerate(members)):
        for episode in share:
            by_task[episode.task_id].append(episode)
    return [Group(number, Task(name, ""), by_task[name]) for number, name in enumerate(sorted(by_task))]


async def score_control(config: Config, progress: Progress) -> list[Group]:
    games, weights = await check_control(config)
    crew, progress.model_ready = LocalCrew(ControlWorker(config, games)), True
    try:
        await crew.publish(weights, 0)
        return await play_held_out(config, crew, progress)
    finally:
        await crew.worker.close()


class ControlTrainee(Trainee[Batch]):
    def __init__(
        self,
        config: Config,
        games: Games,
        learner: "ControlLearner",
        thread: DaemonThread,
        crew: Crew[ControlWorker],
        progress: Progress,
    ) -> None:
        def rounds(stream: Stream) -> ControlRounds:
            return ControlRounds(config, crew, len(games.spaces), stream)

        self._config, self._learner, self._thread, self._progress = config, learner, thread, progress
        self.crew, self.fingerprint, self.rate, self.health = crew, fingerprint(games), learner.rate, Health(config)
        self.source = ControlSource(config, rounds(Stream.TRAINING), self.health, progress)
        self._requested = defaultdict[bool, ControlRounds](lambda: rounds(Stream.REQUESTED))
        self.holds_out, progress.sampled_unit = config.eval.tasks > 0, "steps"

    @classmethod
    async def load(
        cls,
        config: Config,
        games: Games,
        weights: Weights,
        resumed: ResumePoint | None,
        progress: Progress,
        stack: AsyncExitStack,
    ) -> Self:
        crew: Crew[ControlWorker]
        importing = asyncio.create_task(asyncio.to_thread(import_module, "rlrollout.learner.actor_critic"))
        if config.ray.enabled:
            from rlrollout.orchestrator.cluster.connection import connect

            cluster = await connect(config, progress, stack)  # before anything imports Ray
            from rlrollout.orchestrator.cluster.workers import RayCrew

            crew = await RayCrew.start(cluster, ControlWorker.open, stack)
            stack.callback((thread := DaemonThread("learner")).close)
        else:
            stack.push_async_callback((worker := ControlWorker(config, games)).close)
            crew, thread = LocalCrew(worker), worker.thread  # taking turns on one thread keeps its core's cache warm
        learner = await thread.run(partial((await importing).ControlLearner, config, weights))
        stack.callback(learner.close)
        if resumed:
            await asyncio.to_thread(learner.restore, resumed.checkpoint.path, resumed.checkpoint.step)
        await (trainee := cls(config, games, learner, thread, crew, progress)).publish()
        return trainee

    @property
    def version(self) -> int:
        return self._learner.version

    async def prepare(self, resumed: ResumePoint | None) -> Iterable[str]:
        return ()

    async def train(self, batch: Batch, will_publish: bool) -> Json | None:
        run = asyncio.to_thread if self._thread.busy else self._thread.run  # with a late fragment, which may never end
        return await run(partial(self._learner.train, batch))

    async def publish(self) -> None:
        await self.crew.publish(self._learner.weights(), self.version)

    async def play_held_out(self) -> list[Group]:
        return await play_held_out(self._config, self.crew, self._progress)

    async def sample(self, budget: Budget) -> Sampled:
        (rounds := self._requested[budget.random_actions]).forget_older_than(self._config.rollout.max_staleness)
        return await rounds.collect(budget)

    async def try_out(self, count: int) -> Trial[Batch]:
        """A batch stands for a group."""
        self._progress.begin("playing")
        began, batches = time.monotonic(), [(await self.sample(self._config.rollout)).batch for _ in range(count)]
        useful = [batch for batch in batches if any(own["rewards"].any() for own in batch.policies.values())]
        groups = [Group(number, Task("", ""), batch.episodes) for number, batch in enumerate(batches)]
        return Trial(groups, len(useful), next(iter(useful), None), 1, (time.monotonic() - began) / count)

    def save(self, folder: Path) -> None:
        self._learner.save(folder)
