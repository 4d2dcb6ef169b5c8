"""Builds the sampler and the learner in this process, and gives each a thread."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, Protocol

import torch

from rlrollout.config.environments import ProxyConfig
from rlrollout.config.schema import Config
from rlrollout.errors import RunError
from rlrollout.learner.learner import Learner
from rlrollout.learner.team import ALONE, Team
from rlrollout.model.chat import Chat
from rlrollout.model.device import choose_device, choose_dtype
from rlrollout.model.loading import cast_weights, load_module, load_policy
from rlrollout.model.network import Network
from rlrollout.model.portable import to_arrays
from rlrollout.sampler.engine import Engine
from rlrollout.sampler.local import LocalSampler
from rlrollout.store.checkpoints import Checkpoint
from rlrollout.types import Episode, Group, Json, Policy


async def _run_on[Result](thread: ThreadPoolExecutor, function: Callable[..., Result], *arguments: Any) -> Result:
    try:
        return await asyncio.wrap_future(thread.submit(function, *arguments))
    except torch.OutOfMemoryError:
        raise RunError(
            "The model and its optimiser do not fit the device's memory. "
            "Set model.lora.rank=16, lower learner.micro_batch_tokens, or choose a smaller model."
        ) from None


class Sampler(Policy, Protocol):
    """Our own, or an outside engine's."""

    step_began: float | None

    @property
    def version(self) -> int: ...

    @property
    def busy_seconds(self) -> float: ...

    @property
    def longest(self) -> int | None:
        """The most tokens of a prompt and its reply, if it has a limit of its own."""

    async def load_weights(self, weights: Any, version: int) -> None: ...

    async def forget_prefixes(self) -> None: ...


class Learners(Protocol):
    """One learner in this process, several on Ray, or Tinker's. The methods are those of `Learner`."""

    rate: float

    @property
    def version(self) -> int: ...

    async def train(self, groups: list[Group], rehearsed: Sequence[Episode] = ()) -> Json | None: ...

    async def imitate(self, episodes: list[Episode], rate: float) -> float | None: ...

    async def start_afresh(self) -> None: ...

    async def gap(self, episode: Episode) -> float: ...

    async def weights(self) -> Any:
        """In the form that its sampler takes. Good until the next step."""

    def save(self, folder: Path) -> None:
        """Blocks."""


class OurLearners(ABC):
    @abstractmethod
    async def call[**P, R](
        self, method: Callable[Concatenate[Learner, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R: ...

    async def train(self, groups: list[Group], rehearsed: Sequence[Episode] = ()) -> Json | None:
        return await self.call(Learner.train, groups, rehearsed)

    async def imitate(self, episodes: list[Episode], rate: float) -> float | None:
        return await self.call(Learner.imitate, episodes, rate)

    async def start_afresh(self) -> None:
        await self.call(Learner.start_afresh)

    async def gap(self, episode: Episode) -> float:
        return await self.call(Learner.gap, episode)


class LocalLearner(OurLearners):
    def __init__(self, learner: Learner, thread: ThreadPoolExecutor, weights_travel: bool) -> None:
        self.learner, self.thread, self.rate = learner, thread, learner.rate
        self._weights_travel = weights_travel

    @property
    def version(self) -> int:
        return self.learner.version

    async def call[**P, R](
        self, method: Callable[Concatenate[Learner, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        return await _run_on(self.thread, partial(method, self.learner, *args, **kwargs))

    async def weights(self) -> Any:
        weights = self.learner.network.trainable()
        return await _run_on(self.thread, to_arrays, weights) if self._weights_travel else weights

    def save(self, folder: Path) -> None:
        self.learner.save(folder)


@dataclass
class Placement:
    learners: Learners
    sampler: Sampler
    overlapped: bool  # the two can run at once
    judge: Sampler | None = None  # the starting model, for a proxy that judges with it

    async def train_and_publish(self, batch: list[Group], rehearsed: list[Episode]) -> Json | None:
        """Where the two take turns, the step borrows the sampler's memory, and leaves it with the new weights."""
        learners, sampler = self.learners, self.sampler
        if self.overlapped or sampler.version != learners.version:
            return await learners.train(batch, rehearsed)
        assert isinstance(learners, LocalLearner) and isinstance(sampler, LocalSampler)
        engine = sampler.engine

        def in_the_samplers_memory(learner: Learner) -> Json | None:
            weights = learner.network.trainable()
            try:
                with learner.optimizer.borrowing(engine.release_weights(weights)):
                    return learner.train(batch, rehearsed)
            finally:  # if the step fails, these are the weights that it had
                engine.load_weights(weights, learner.version)

        return await learners.call(in_the_samplers_memory)


class _FreshThreads(ThreadPoolExecutor):
    """Each job's OpenMP workers end with it. While idle ones outnumber the cores, OpenMP makes all others sleep."""

    def submit[Result](self, function: Callable[..., Result], /, *arguments: Any, **keywords: Any) -> Future[Result]:
        def on_its_own_thread() -> Result:
            with ThreadPoolExecutor(1) as fresh:
                return fresh.submit(function, *arguments, **keywords).result()

        return super().submit(on_its_own_thread)


def _thread(name: str, stack: AsyncExitStack, *, fresh: bool = False) -> ThreadPoolExecutor:
    thread = (_FreshThreads if fresh else ThreadPoolExecutor)(1, name)
    stack.callback(thread.shutdown, wait=False, cancel_futures=True)
    return thread


async def _start_sampler(
    config: Config,
    chat: Chat,
    network: Callable[[], Network],
    version: int,
    thread: ThreadPoolExecutor,
    stack: AsyncExitStack,
) -> LocalSampler:
    engine = await _run_on(thread, lambda: Engine(network(), config.sampler, chat.stop_ids, version))
    sampler = LocalSampler(engine, thread)
    stack.push_async_callback(sampler.close)
    return sampler


def checkpoints_to_restore(config: Config, checkpoint: Checkpoint | None) -> list[Checkpoint]:
    """After a warm start, KL is measured from the first checkpoint, so that comes first."""
    if checkpoint is None:
        return []
    first = Checkpoint.at(checkpoint.path.with_name("step-000000")) if config.learner.kl_coef else None
    return [*filter(None, [first]), checkpoint]


async def _new_learner(config: Config, stack: AsyncExitStack, team: Team = ALONE) -> LocalLearner:
    device = await asyncio.to_thread(choose_device, config.model)
    thread = _thread("learner", stack, fresh=isinstance(config.env, ProxyConfig) and device.type == "cpu")
    learner = await _run_on(thread, lambda: Learner(config, device, choose_dtype(config.model, device), team))
    return LocalLearner(learner, thread, config.ray.enabled)


async def _restore(config: Config, learners: LocalLearner, checkpoint: Checkpoint | None) -> None:
    for number, each in enumerate(checkpoints_to_restore(config, checkpoint)):
        if number:
            await learners.call(Learner.start_afresh)
        await learners.call(Learner.restore, each.path, each.step)


async def place_learner(
    config: Config, checkpoint: Checkpoint | None, stack: AsyncExitStack, team: Team = ALONE
) -> LocalLearner:
    await _restore(config, learners := await _new_learner(config, stack, team), checkpoint)
    return learners


async def place_judged_learner(
    config: Config, chat: Chat, checkpoint: Checkpoint | None, stack: AsyncExitStack
) -> tuple[LocalLearner, LocalSampler | None]:
    learners, judge = await _new_learner(config, stack), None
    if isinstance(config.env, ProxyConfig) and config.env.judge == "local":
        judge = await _start_sampler(config, chat, learners.learner.network.snapshot, 0, learners.thread, stack)
    await _restore(config, learners, checkpoint)
    return learners, judge


async def place_training(config: Config, chat: Chat, checkpoint: Checkpoint | None, stack: AsyncExitStack) -> Placement:
    learners, judge = await place_judged_learner(config, chat, checkpoint, stack)
    network, thread = learners.learner.network, learners.thread
    # On a CPU the two take turns with all the cores, which beats fighting over them. But clients cannot wait.
    take_turns = network.device.type == "cpu" and not isinstance(config.env, ProxyConfig)
    sampler_thread = thread if take_turns else _thread("sampler", stack)
    sampler = await _start_sampler(config, chat, network.snapshot, learners.version, sampler_thread, stack)
    return Placement(learners, sampler, not take_turns, judge)


async def place_policy_sampler(config: Config, chat: Chat, stack: AsyncExitStack) -> LocalSampler:
    """For a learner that is elsewhere, and sends its weights."""

    def network() -> Network:
        dtype = choose_dtype(config.model, device := choose_device(config.model))
        module = cast_weights(load_policy(config.model, dtype, config.run.seed), dtype)
        return Network(module.requires_grad_(False).to(device), config.model.may_round)

    return await _start_sampler(config, chat, network, 0, _thread("sampler", stack), stack)


async def place_sampler(config: Config, chat: Chat, version: int, stack: AsyncExitStack) -> LocalSampler:
    def network() -> Network:
        device = choose_device(config.model)
        module = load_module(config.model.name, choose_dtype(config.model, device), merge=False)
        return Network(module.to(device), config.model.may_round)

    return await _start_sampler(config, chat, network, version, _thread("sampler", stack), stack)
