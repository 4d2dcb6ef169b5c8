"""The Python interface: start a run, steer it, and stop it."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from rlrollout.config.loading import ConfigSource
from rlrollout.config.scaling import Budget
from rlrollout.config.schema import Config
from rlrollout.config.validation import validate_section
from rlrollout.envs.tasks import prompt_key
from rlrollout.errors import InputError, RunError
from rlrollout.orchestrator.background import Background
from rlrollout.orchestrator.checkup import check_learning
from rlrollout.orchestrator.evaluation import EvalRequest, run_request
from rlrollout.orchestrator.loading import check_plan, load_trainee
from rlrollout.orchestrator.orchestrator import Orchestrator
from rlrollout.orchestrator.plan import make_plan
from rlrollout.orchestrator.progress import Progress
from rlrollout.orchestrator.rescoring import Saved
from rlrollout.store.checkpoints import Checkpoint
from rlrollout.types import Episode, Json

if TYPE_CHECKING:
    from rlrollout.batches import Sampled
    from rlrollout.orchestrator.language import LanguageTrainee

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
        self._stop, self._adding, self._sampling = asyncio.Event(), asyncio.Lock(), asyncio.Lock()
        self._loading: asyncio.Task[Orchestrator[Any]] | None = None
        self._outcome: Future[Json] | None = None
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
        self._call(check_plan(self._plan))
        return self.config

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

    def sample(self, **budget: Any) -> "Sampled":
        """Steps from all workers, in rounds, with the current weights. They are not trained on.

        The keywords are `env_steps` or `agent_steps`, `round_timeout`, `deadline` and `random_actions`. The keys of
        those names under `rollout` are their defaults.
        """
        defaults = self.config.rollout.model_dump(include=set(Budget.model_fields))
        if budget.keys() & {"env_steps", "agent_steps"}:
            defaults |= {"env_steps": None, "agent_steps": None}
        return self._call(self._sample(validate_section("sample", Budget, defaults | budget)))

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

    async def _orchestrator(self) -> Orchestrator[Any]:
        self._loading = self._loading or asyncio.create_task(self._load())
        await asyncio.wait([loading := self._loading])  # a caller that is cancelled leaves it running
        return loading.result()

    async def _load(self) -> Orchestrator[Any]:
        for name in filter(None, [self.config.model.name, self.config.distill.teacher]):
            if base := Checkpoint.at(Path(name)):
                base.pin()  # this run needs it for every resume, and its adapters for ever
        trainee, resumed = await load_trainee(self._plan, self.progress, self._stack)
        orchestrator = Orchestrator(self._plan, trainee, self.progress, self._stop, self._callbacks)
        await orchestrator.begin(resumed)
        return orchestrator

    async def _language_model(self) -> "LanguageTrainee":
        if self.config.env.kind == "gymnasium":
            raise InputError("env.kind gymnasium takes no prompts or tasks. For its steps, use sample.")
        return cast("LanguageTrainee", (await self._orchestrator()).trainee)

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
        trainee = await self._language_model()
        async with self._adding:
            tasks = await trainee.check_new_tasks(rows)
            if self.done:
                raise RunError("The run has ended, so it takes no more tasks.")
            trainee.add_tasks(tasks)
            self._plan.folder.add_prompt_keys(map(prompt_key, tasks))

    async def _rollout(self, rows: list[Row], samples: int, temperature: float | None) -> list[Episode]:
        return await (await self._language_model()).rollout(rows, samples, temperature)

    async def _sample(self, budget: Budget) -> "Sampled":
        trainee = (await self._orchestrator()).trainee
        async with self._sampling:
            return await trainee.sample(budget)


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
    best: bool = False,
    endpoint: str | None = None,
    endpoint_model: str | None = None,
    rescore: Saved | None = None,
    progress: Progress | None = None,
) -> Json:
    """What `rlrollout eval --json` prints."""
    request = EvalRequest(target, overrides, against, best, endpoint, endpoint_model, rescore)
    with closing(Background()) as background:
        return background.submit(run_request(request, progress or Progress())).result()


def check(config: ConfigSource, overrides: Sequence[str] = (), *, groups: int = 8) -> Json:
    """What `rlrollout check --json` prints."""
    with closing(Background()) as background:
        return background.submit(check_learning(config, overrides, groups, Progress())).result()
