"""Builds the sampler and the learner in this process, and gives each a thread."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import torch

from rlrollout.config.environments import ProxyConfig
from rlrollout.config.schema import Config
from rlrollout.errors import RunError
from rlrollout.learner.learner import Learner
from rlrollout.model.chat import Chat
from rlrollout.model.device import choose_device, choose_dtype
from rlrollout.model.loading import load_module
from rlrollout.model.network import Network
from rlrollout.sampler.engine import Engine
from rlrollout.sampler.local import LocalSampler
from rlrollout.store.checkpoints import Checkpoint
from rlrollout.types import Group, Json


async def _run_on[Result](thread: ThreadPoolExecutor, function: Callable[..., Result], *arguments: Any) -> Result:
    try:
        return await asyncio.wrap_future(thread.submit(function, *arguments))
    except torch.OutOfMemoryError:
        raise RunError(
            "The model and its optimiser do not fit the device's memory. "
            "Set model.lora.rank=16, lower learner.micro_batch_tokens, or choose a smaller model."
        ) from None


@dataclass
class Placement:
    learner: Learner
    sampler: LocalSampler
    overlapped: bool  # the two can run at once
    _learner_thread: ThreadPoolExecutor
    judge: LocalSampler | None = None  # the starting model, for a proxy that judges with it

    async def on_learner[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await _run_on(self._learner_thread, function, *arguments)

    async def train(self, batch: list[Group], will_publish: bool) -> Json | None:
        learner, engine = self.learner, self.sampler.engine

        def in_the_samplers_memory() -> Json | None:
            weights = learner.network.trainable()
            engine.release_weights(weights)
            try:
                return learner.train(batch)
            finally:
                engine.load_weights(weights, learner.version)

        # On one thread the sampler rests meanwhile. If the step fails, it gets back the weights that it had.
        if will_publish and not self.overlapped and engine.version == learner.version:
            return await self.on_learner(in_the_samplers_memory)
        return await self.on_learner(learner.train, batch)

    async def publish(self) -> None:
        await self.sampler.load_weights(self.learner.network.trainable(), self.learner.version)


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


async def place_training(config: Config, chat: Chat, checkpoint: Checkpoint | None, stack: AsyncExitStack) -> Placement:
    serves, judge = isinstance(config.env, ProxyConfig), None
    device = await asyncio.to_thread(choose_device, config.model)
    thread = _thread("learner", stack, fresh=serves and device.type == "cpu")
    learner = await _run_on(thread, lambda: Learner(config, device, choose_dtype(config.model, device)))
    if isinstance(config.env, ProxyConfig) and config.env.judge == "local":
        judge = await _start_sampler(config, chat, learner.network.snapshot, 0, thread, stack)
    if checkpoint and config.learner.kl_coef and (first := Checkpoint.at(checkpoint.path.with_name("step-000000"))):
        await _run_on(thread, learner.restore, first.path, 0)  # after a warm start, KL is measured from there
        await _run_on(thread, learner.start_afresh)
    if checkpoint:
        await _run_on(thread, learner.restore, checkpoint.path, checkpoint.step)
    # On a CPU the two take turns with all the cores, which beats fighting over them. But clients cannot wait.
    sampler_thread = thread if device.type == "cpu" and not serves else _thread("sampler", stack)
    sampler = await _start_sampler(config, chat, learner.network.snapshot, learner.version, sampler_thread, stack)
    return Placement(learner, sampler, sampler_thread is not thread, thread, judge)


async def place_sampler(config: Config, chat: Chat, version: int, stack: AsyncExitStack) -> LocalSampler:
    def network() -> Network:
        device = choose_device(config.model)
        return Network(load_module(config.model.name, choose_dtype(config.model, device), merge=False).to(device))

    return await _start_sampler(config, chat, network, version, _thread("sampler", stack), stack)
