"""The one training loop. Lock-step training is this loop at `max_staleness: 0`."""

import asyncio
import inspect
import logging
import time
from collections.abc import Callable

from rlrollout.config.loading import dump_config
from rlrollout.errors import EpisodeTooLong, RunError, describe
from rlrollout.orchestrator.health import Mastered
from rlrollout.orchestrator.plan import Plan, ResumePoint
from rlrollout.orchestrator.progress import Progress
from rlrollout.orchestrator.scores import summarise
from rlrollout.orchestrator.stopping import Stopped, unless_stopped
from rlrollout.orchestrator.timing import Timing
from rlrollout.orchestrator.trackers import Trackers
from rlrollout.orchestrator.trainee import Trainee
from rlrollout.types import Group, Json

logger = logging.getLogger(__name__)

_PROBE_EVERY = 10  # steps without a measured sampler-learner gap


class Orchestrator[Batch]:
    def __init__(
        self,
        plan: Plan,
        trainee: Trainee[Batch],
        progress: Progress,
        stop: asyncio.Event,
        callbacks: list[Callable[[int], object]],
    ) -> None:
        self.config, self.trainee, self.folder = plan.config.replace("learner", lr=trainee.rate), trainee, plan.folder
        self._plan, self._progress, self._stop, self._callbacks = plan, progress, stop, callbacks
        self._crew, self._source, self._health = trainee.crew, trainee.source, trainee.health
        self._last_gap_step = trainee.version
        self._warm_start: Json | None = None
        self._unwritten: tuple[Json, list[Group]] | None = None
        self._began, self._timing, self._trackers = time.monotonic(), Timing(), Trackers()

    @property
    def _step(self) -> int:
        return self.trainee.version

    async def begin(self, resumed: ResumePoint | None) -> None:
        if resumed:
            self._source.restore(resumed.state["collector"], keep_ready=resumed.same_rollouts)
            logger.info(f"Resuming from {resumed.checkpoint.path}")
            self._warm_start = resumed.state["warm_start"]
        keys = await self.trainee.prepare(resumed)
        details = {"name": self._plan.name, "source": self._plan.source}
        step = resumed.checkpoint.step if resumed else None
        # A proxy's episodes cannot be played again, so those that a crash leaves beyond the checkpoint are kept.
        irreplaceable = self.trainee.serves_clients and self.folder.episodes_of(self._step + 1).exists()
        if self._plan.rewind_to is not None or irreplaceable:
            logger.info(f"What came later is now in {await asyncio.to_thread(self.folder.rewind, self._step)}")
        await self._write(self.folder.begin, details, dump_config(self.config), keys, step)
        await self._write(self.folder.write_summary, self._summary("running"))
        progress = self._progress
        progress.folder, progress.steps, progress.evals = self.folder.path, self.config.run.steps, self.folder.evals()
        progress.step = progress.policy_version = self._step
        progress.workers, progress.model_ready = self._crew.status, True

    async def run(self) -> Json:
        """Trains until the run ends, saves whatever the ending, and returns the summary or raises the failure."""
        status, failure = "completed", None
        try:
            await self._train()
        except Stopped:
            status = "stopped"
        except Mastered:
            status = "mastered"
        except Exception as error:
            status, failure = "failed", error
        await self._source.halt()
        try:
            await self._write_step()  # if the disk was full: a checkpoint must not be ahead of the logs
            # Half a warm start is no checkpoint, and a resumed run begins it again.
            if not self.trainee.needs_warm_start:
                await self._save()
                await self._publish()
                if status != "stopped":
                    await self._evaluate()
        except Stopped:
            status = "failed" if failure else "stopped"
        except Exception as error:
            status, failure = "failed", failure or error
        await asyncio.to_thread(self._trackers.close)
        summary = self._summary(status, describe(failure) if failure else None)
        try:
            await self._write(self.folder.log_leftovers, self._source.leftovers())
            await self._write(self.folder.write_summary, summary)
        except RunError as error:
            failure = failure or error
        self._progress.begin(status)
        if failure:
            raise failure
        return summary

    async def _train(self) -> None:
        config = self.config
        await asyncio.to_thread(self._trackers.open, config, self.folder.path, self._step)
        if self.trainee.needs_warm_start:
            self._warm_start = await unless_stopped(self.trainee.warm_start(), self._stop)
            await self._save()
        if not self.trainee.serves_clients:  # a proxy goes on with this file; for others, the checkpoint is the record
            self.folder.unfinished_episodes.unlink(missing_ok=True)
        await self._source.start()
        if self._step == 0 or self._due(config.eval.every):
            await self._evaluate()
        self._timing.restart()
        while self._step < config.run.steps:
            self._progress.begin(f"waiting for {self._progress.waiting_for}")
            began, busy = time.monotonic(), self._crew.busy_seconds
            batch = await unless_stopped(self._source.next_batch(self._step, self._crew.version), self._stop)
            waited = time.monotonic() - began
            sampled = min(waited, self._crew.busy_seconds - busy)
            self._timing.add("sample", sampled)
            self._timing.add("env", waited - sampled)
            if not await self._take_step(batch):
                continue
            if self._due(config.checkpoint.every):
                await self._save()
            if self._due(config.eval.every):
                await self._evaluate()

    async def _take_step(self, batch: Batch) -> bool:
        self._progress.begin("learning")
        began = time.monotonic()
        will_publish = (self._step + 1) % self.config.rollout.sync_interval == 0
        try:
            learned = await self.trainee.train(batch, will_publish)
        except EpisodeTooLong as error:
            if not self.trainee.serves_clients:
                raise
            logger.warning(f"A batch was not trained on. {error}")  # one client must not end the run for all
            self._source.settle_batch("the learner ran out of memory")
            return False
        self._timing.add("learn", time.monotonic() - began)
        self._source.settle_batch(None if learned else "the gradient was not finite")
        self._health.observe_update(applied=learned is not None)
        if learned is None:
            return False
        try:
            if will_publish:
                await self._publish()
            await self._check_gap(learned, batch)
        finally:
            await self._log_step(batch, learned)
        return True

    async def _log_step(self, batch: Batch, learned: Json) -> None:
        settled, groups = self._source.report(batch, self._step - 1)
        metrics = {
            "step": self._step,
            "policy_version": self._step,
            **settled,
            **learned,
            **self._timing.close_step(settled.get("useful_group_share")),
            **({"workers": workers} if (workers := self._crew.status()) else {}),
        }
        self._unwritten = metrics, groups
        await self._write_step()
        self._health.observe_step(metrics)

    async def _write_step(self) -> None:
        def write(metrics: Json, groups: list[Group]) -> None:
            self.folder.log_step(metrics, groups)
            self._trackers.log("train", metrics)

        if self._unwritten:
            await self._write(write, *self._unwritten)
            self._progress.step = self._step
            self._progress.metrics.append(self._unwritten[0])
            self._unwritten = None

    async def _write[**P](self, writing: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            await asyncio.to_thread(writing, *args, **kwargs)
        except OSError as error:
            raise RunError(f"Cannot write to '{self.folder.path}'. {describe(error)}. Go on with --resume.") from error

    async def _publish(self) -> None:
        if self._progress.policy_version == self._step:
            return
        if self._crew.version != self._step:
            await self.trainee.publish()
        self._progress.policy_version = self._step
        for callback in list(self._callbacks):
            self._progress.begin("waiting for a weight-sync callback")
            await asyncio.to_thread(_call_back, callback, self._step)

    async def _check_gap(self, learned: Json, batch: Batch) -> None:
        if self.config.rollout.random_actions:  # the policy did not sample them
            learned["logprob_gap"] = None
            return
        overdue = self._step - self._last_gap_step >= _PROBE_EVERY
        if learned["logprob_gap"] is None and overdue and self._crew.version == self._step:
            learned["logprob_gap"] = await self.trainee.probe_gap(batch)
        if learned["logprob_gap"] is not None:
            self._last_gap_step = self._step

    async def _evaluate(self) -> None:
        """The learner waits meanwhile, so every reply comes from this step's weights."""
        evals = self._progress.evals
        if not self.trainee.holds_out or (evals and evals[-1]["step"] == self._step):
            return
        await self._publish()
        groups = await unless_stopped(self.trainee.play_held_out(), self._stop)
        for group in groups:
            self._health.observe_outcomes(group)
        result = {"step": self._step, **summarise(groups)}
        await self._write(self.folder.log_eval, result, groups)
        await asyncio.to_thread(self._trackers.log, "eval", result)
        evals.append(result)
        unsaved = self._step and self.config.checkpoint.every and not self.folder.checkpoints.of(self._step)
        if unsaved and await asyncio.to_thread(self.folder.best_step, self._step) == self._step:
            await self._save()

    async def _save(self) -> None:
        self._progress.begin("saving a checkpoint")
        state = {
            "config": self.config.model_dump(),
            "tasks": self.trainee.fingerprint,
            "model": self.trainee.model_fingerprint,
            "collector": self._source.state(),
            "warm_start": self._warm_start,
        }

        def save() -> None:
            self.folder.flush_logs()
            spared = {self.folder.best_step(self._step), 0 if self._warm_start else None}
            self.folder.checkpoints.save(self._step, state, self.trainee.save, self.config.checkpoint.keep, spared)

        try:
            await asyncio.to_thread(save)
        except Exception as error:
            raise RunError(f"Cannot save a checkpoint in '{self.folder.path}'. {describe(error)}") from error

    def _due(self, every: int) -> bool:
        return every > 0 and self._step % every == 0

    def _summary(self, status: str, reason: str | None = None) -> Json:
        evals, best = self._progress.evals, self.folder.best_step()
        return {
            "status": status,
            "reason": reason,
            "run_dir": str(self.folder.path),
            "step": self._step,
            "seconds": time.monotonic() - self._began,
            "episodes": self._source.counts(),
            "warm_start": self._warm_start,
            "time": self._timing.summary(self.config, self.trainee.single_turn),
            "first_eval": evals[0] if evals else None,
            "last_eval": evals[-1] if evals else None,
            "best_eval": next((each for each in evals if each["step"] == best), None),
        }


def _call_back(callback: Callable[[int], object], version: int) -> None:
    try:
        if inspect.iscoroutine(result := callback(version)):
            asyncio.run(result)
    except Exception as error:
        raise RunError(f"A weight-sync callback raised {describe(error)}") from error
