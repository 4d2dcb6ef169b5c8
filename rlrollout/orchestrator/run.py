"""The Python interface: start a run, steer it, and stop it."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from rlrollout.config.environments import ProxyConfig
from rlrollout.config.loading import ConfigSource
from rlrollout.config.schema import Config
from rlrollout.envs.tasks import prompt_key
from rlrollout.errors import InputError, RunError
from rlrollout.model.source import check_model, naming
from rlrollout.orchestrator.background import Background
from rlrollout.orchestrator.evaluation import evaluate_target, find_target
from rlrollout.orchestrator.plan import make_plan
from rlrollout.orchestrator.progress import Progress
from rlrollout.orchestrator.proxy_parts import check_proxy
from rlrollout.orchestrator.startup import check_training, load_chat, open_slots
from rlrollout.store.checkpoints import Checkpoint
from rlrollout.types import Episode, Group, Json, Sampling, Stream

if TYPE_CHECKING:
    from rlrollout.orchestrator.orchestrator import Orchestrator

Row = str | Mapping[str, Any]


class Run:
    """A training run in the background. Its methods may be called from any thread, and from its callbacks."""

    def __init__(
        self,
        config: ConfigSource,
        overrides: Sequence[str] = (),
        *,
        resume: bool = False,
        resume_from: int | None = None,
    ) -> None:
        self.progress = Progress()
        self._plan = make_plan(config, overrides, resume, resume_from)
        self._callbacks: list[Callable[[int], object]] = []
        self._background = Background()
        self._stack = AsyncExitStack()
        self._stop, self._adding = asyncio.Event(), asyncio.Lock()
        self._loading: asyncio.Task[Orchestrator] | None = None
        self._outcome: Future[Json] | None = None
        self._requested_groups = 0
        self._outcome_seen = False

    @property
    def config(self) -> Config:
        return self._plan.config

    @property
    def path(self) -> Path:
        return self._plan.folder.path

    @property
    def done(self) -> bool:
        return self._outcome is not None and self._outcome.done()

    def check(self) -> Config:
        """Makes every check that needs neither the model nor the network, and writes nothing."""
        return self._call(self._check())

    def start(self) -> Self:
        if self._outcome is None:
            self._outcome = self._submit(self._train())
        return self

    def wait(self, timeout: float | None = None) -> Json:
        """The summary, once the run has ended. Raises the run's error if it failed."""
        self.start()
        assert self._outcome
        self._outcome.exception(timeout)
        self._outcome_seen = True
        return self._outcome.result()

    def stop(self) -> None:
        """Asks the run to save and end, and returns at once."""
        if not self._background.loop.is_closed():
            self._background.loop.call_soon_threadsafe(self._stop.set)

    def on_weight_sync(self, callback: Callable[[int], object]) -> None:
        """`callback(version)`, sync or async, runs whenever the sampler has new weights. Training waits for it."""
        self._callbacks.append(callback)

    def add_tasks(self, rows: Iterable[Row]) -> None:
        """Rows as in a task file. They are played next, and stay among the training tasks."""
        self._call(self._add_tasks(_listed(rows)))

    def rollout(self, prompts: Iterable[Row], *, samples: int = 1, temperature: float | None = None) -> list[Episode]:
        """Replies from the current weights, not trained on. Rows are scored; bare prompts are not."""
        if samples < 1 or (temperature or 0) < 0:
            raise InputError("rollout needs samples of 1 or more, and a temperature of 0 or more.")
        return self._call(self._rollout(_listed(prompts), samples, temperature))

    def close(self) -> None:
        """Stops the run if it is going, waits for its save, and frees the model."""
        if self._background.loop.is_closed():
            return
        self.stop()
        if self._outcome:
            self._outcome.exception()
        self._call(self._unload())
        self._background.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close()
        if self._outcome and kind is None and not self._outcome_seen:
            self._outcome.result()  # a failure that nobody asked about must not pass unseen

    def _submit[Result](self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        if self._background.loop.is_closed():
            work.close()
            raise RunError("The run is closed.")
        return self._background.submit(work)

    def _call[Result](self, work: Coroutine[Any, Any, Result]) -> Result:
        return self._submit(work).result()

    async def _check(self) -> Config:
        async with AsyncExitStack() as stack:
            _, tasks, _, _ = await check_training(self.config, stack)
            if isinstance(self.config.env, ProxyConfig):
                await check_proxy(self.config.env, stack)
        check_model(self.config.model.name, download=False)
        if teacher := self.config.distill.teacher:
            with naming("distill.teacher"):
                check_model(teacher, download=False)
        self._plan.resume_point(tasks.fingerprint())
        return self.config

    async def _orchestrator(self) -> "Orchestrator":
        self._loading = self._loading or asyncio.create_task(self._load())
        await asyncio.wait([loading := self._loading])  # a caller that is cancelled leaves it running
        return loading.result()

    async def _load(self) -> "Orchestrator":
        plan, stack = self._plan, self._stack
        if plan.folder.exists():
            plan.claim_folder()
        for name in filter(None, [plan.config.model.name, plan.config.distill.teacher]):
            if base := Checkpoint.at(Path(name)):
                base.pin()  # this run needs it for every resume, and its adapters for ever
        stack.callback(lambda: plan.folder.release())
        environment, tasks, curriculum, transcripts = await check_training(plan.config, stack)
        fingerprint = await asyncio.to_thread(tasks.fingerprint)
        resumed = plan.resume_point(fingerprint)
        proxy = None
        if isinstance(plan.config.env, ProxyConfig):
            proxy = await check_proxy(plan.config.env, stack)
            proxy.reserve_port(plan.config.env, stack)
        await open_slots(environment, tasks, self.progress)
        chat = await load_chat(plan.config, environment, tasks.train + tasks.held_out, self.progress, training=True)
        from rlrollout.orchestrator.orchestrator import Orchestrator, Parts
        from rlrollout.orchestrator.placement import place_training

        placement = await place_training(plan.config, chat, resumed.checkpoint if resumed else None, stack)
        plan.claim_folder()
        parts = Parts(environment, tasks, curriculum, transcripts, fingerprint, chat, placement, proxy)
        orchestrator = Orchestrator(plan, parts, self.progress, self._stop, self._callbacks)
        await orchestrator.begin(resumed)
        return orchestrator

    async def _train(self) -> Json:
        try:
            return await (await self._orchestrator()).run()
        finally:
            self._plan.folder.release()

    async def _unload(self) -> None:
        if self._loading:
            await asyncio.wait([self._loading])
        await self._stack.aclose()
        self._loading = None

    async def _add_tasks(self, rows: list[Row]) -> None:
        orchestrator = await self._orchestrator()
        from rlrollout.rollout.prompts import check_prompts

        parts, curriculum = orchestrator.parts, orchestrator.parts.curriculum
        if parts.proxy:
            raise InputError("A proxy learns from its clients' conversations, and takes no tasks.")
        async with self._adding:
            tasks = parts.environment.make_tasks("added task", rows, len(curriculum.added) + 1)
            held_out = await asyncio.to_thread(lambda: set(map(prompt_key, parts.tasks.held_out)))
            if leaked := next((task for task in tasks if prompt_key(task) in held_out), None):
                raise InputError(f"{leaked.id}: its prompt is held out for evaluation, so it cannot be trained on.")
            await parts.environment.check_tasks(tasks)
            await asyncio.to_thread(check_prompts, parts.chat, tasks)
            if self.done:
                raise RunError("The run has ended, so it takes no more tasks.")
            curriculum.add(tasks)
            orchestrator.folder.add_prompt_keys(map(prompt_key, tasks))

    async def _rollout(self, rows: list[Row], samples: int, temperature: float | None) -> list[Episode]:
        orchestrator = await self._orchestrator()
        worker, environment, rollout = orchestrator.worker, orchestrator.parts.environment, self.config.rollout
        tasks, scored = environment.make_tasks("prompt", rows), [isinstance(row, Mapping) for row in rows]
        await environment.check_tasks([task for task, is_row in zip(tasks, scored, strict=True) if is_row])
        groups = [Group.of(self._requested_groups + index, task, samples) for index, task in enumerate(tasks)]
        self._requested_groups += len(groups)
        sampling = Sampling(
            Stream.REQUESTED, rollout.temperature if temperature is None else temperature, rollout.max_new_tokens
        )
        await asyncio.gather(
            *(
                (worker.play if is_row else worker.reply)(group, sampling)
                for group, is_row in zip(groups, scored, strict=True)
            )
        )
        return [episode for group in groups for episode in group.episodes]


def _listed(rows: Iterable[Row]) -> list[Row]:
    return [rows] if isinstance(rows, str | Mapping) else list(rows)


def train(config: ConfigSource, overrides: Sequence[str] = (), *, resume: bool = False) -> Json:
    """Trains to the end, and returns the run's summary."""
    with Run(config, overrides, resume=resume) as run:
        return run.wait()


def evaluate(
    target: str | Path | None = None,
    overrides: Sequence[str] = (),
    *,
    against: str | Path | None = None,
    progress: Progress | None = None,
) -> Json:
    """What `rlrollout eval --json` prints."""
    targets = find_target(target, overrides), None if against is None else find_target(against, ())
    with closing(Background()) as background:
        return background.submit(evaluate_target(*targets, progress or Progress())).result()
