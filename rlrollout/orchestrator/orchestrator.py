"""The one training loop. Lock-step training is this loop at `max_staleness: 0`."""

import asyncio
import inspect
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from rlrollout.config.loading import dump_config
from rlrollout.curriculum.base import Curriculum
from rlrollout.envs.base import Environment
from rlrollout.envs.tasks import TaskSets, prompt_key
from rlrollout.envs.transcripts import Transcript
from rlrollout.errors import EpisodeTooLong, RunError, describe
from rlrollout.model.chat import Chat
from rlrollout.orchestrator import warm_start
from rlrollout.orchestrator.collector import Collector
from rlrollout.orchestrator.evaluation import play_held_out
from rlrollout.orchestrator.health import Health, Mastered
from rlrollout.orchestrator.placement import Placement
from rlrollout.orchestrator.plan import Plan, ResumePoint
from rlrollout.orchestrator.progress import Progress
from rlrollout.orchestrator.proxy_parts import ProxyParts
from rlrollout.orchestrator.scores import summarise
from rlrollout.orchestrator.source import Source
from rlrollout.orchestrator.stopping import Stopped, unless_stopped
from rlrollout.orchestrator.timing import Timing
from rlrollout.rollout.worker import RolloutWorker
from rlrollout.types import Episode, Group, Json, Sampling, Stream

logger = logging.getLogger(__name__)

_PROBE_EVERY = 10  # steps without a measured sampler-learner gap
_PROBE_TOKENS = 8


@dataclass
class Parts:
    environment: Environment
    tasks: TaskSets
    curriculum: Curriculum
    transcripts: list[Transcript]
    fingerprint: str
    chat: Chat
    placement: Placement
    proxy: ProxyParts | None


class Orchestrator:
    def __init__(
        self,
        plan: Plan,
        parts: Parts,
        progress: Progress,
        stop: asyncio.Event,
        callbacks: list[Callable[[int], object]],
    ) -> None:
        self._learner, self._sampler = parts.placement.learner, parts.placement.sampler
        self.config = config = plan.config.replace("learner", lr=self._learner.rate)
        self.parts, self.folder = parts, plan.folder
        self._plan, self._progress, self._stop, self._callbacks = plan, progress, stop, callbacks
        self.worker = RolloutWorker(config, parts.environment, parts.chat, self._sampler)
        self._health = Health(config)
        self._source = self._make_source()
        self._last_gap_step = self._learner.version
        self._examples: list[Episode] = []  # of a warm start that has not finished
        self._warm_start: Json | None = None
        self._began, self._timing = time.monotonic(), Timing()

    @property
    def _step(self) -> int:
        return self._learner.version

    def _make_source(self) -> Source:
        config, parts, shared = self.config, self.parts, (self.folder, self._health, self._progress)
        if parts.proxy:
            from rlrollout.orchestrator.proxy_source import ProxySource

            return ProxySource(config, parts.proxy, parts.chat, parts.placement, *shared)
        sampling = Sampling(Stream.TRAINING, config.rollout.temperature, config.rollout.max_new_tokens)
        play = partial(self.worker.play, sampling=sampling)
        sampler_seconds = (lambda: self._sampler.busy_seconds) if parts.placement.overlapped else None
        return Collector(config, parts.curriculum, play, *shared, sampler_seconds)

    async def begin(self, resumed: ResumePoint | None) -> None:
        if resumed:
            self._source.restore(resumed.state["collector"], keep_ready=resumed.same_rollouts)
            if added := self.parts.curriculum.added:
                await self.parts.environment.check_tasks(added)
            logger.info(f"Resuming from {resumed.checkpoint.path}")
            self._warm_start = resumed.state["warm_start"]
        elif self.config.warm_start.enabled:
            parts = self.parts
            self._examples = await warm_start.gather_examples(
                self.config, self.worker, parts.chat, parts.tasks.train, parts.transcripts, self._progress
            )
        details = {"name": self._plan.name, "source": self._plan.source}
        keys = chain(map(prompt_key, self.parts.curriculum.tasks), (each.key for each in self.parts.transcripts))
        step = resumed.checkpoint.step if resumed else None
        # A proxy's episodes cannot be played again, so those that a crash leaves beyond the checkpoint are kept.
        if self._plan.rewind_to is not None or (self.parts.proxy and self.folder.episodes_of(self._step + 1).exists()):
            logger.info(f"What came later is now in {await asyncio.to_thread(self.folder.rewind, self._step)}")
        await asyncio.to_thread(self.folder.begin, details, dump_config(self.config), keys, step)
        self.folder.write_summary(self._summary("running"))
        progress = self._progress
        progress.folder, progress.steps, progress.evals = self.folder.path, self.config.run.steps, self.folder.evals()
        progress.step = progress.policy_version = self._step
        progress.model_ready = True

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
            if not self._examples:  # half a warm start is no checkpoint, and a resumed run begins it again
                await self._save()
                await self._publish()
                if status != "stopped":
                    await self._evaluate()
        except Stopped:
            status = "failed" if failure else "stopped"
        except Exception as error:
            status, failure = "failed", failure or error
        self.folder.log_leftovers(self._source.leftovers())
        summary = self._summary(status, describe(failure) if failure else None)
        self.folder.write_summary(summary)
        self._progress.begin(status)
        if failure:
            raise failure
        return summary

    async def _train(self) -> None:
        config = self.config
        if self._examples:
            imitating = warm_start.imitate(config, self.parts.placement, self._examples, self._progress)
            self._warm_start, self._examples = await unless_stopped(imitating, self._stop), []
            await self._save()
        await self._source.start()
        if self._step == 0 or self._due(config.eval.every):
            await self._evaluate()
        self._timing.restart()
        while self._step < config.run.steps:
            self._update_trainer_state()
            self._progress.begin("waiting for feedback" if self.parts.proxy else "waiting for rollouts")
            began, busy = time.monotonic(), self._sampler.busy_seconds
            batch = await unless_stopped(self._source.next_batch(self._step, self._sampler.version), self._stop)
            waited = time.monotonic() - began
            sampled = min(waited, self._sampler.busy_seconds - busy)
            self._timing.add("sample", sampled)
            self._timing.add("env", waited - sampled)
            if not await self._take_step(batch):
                continue
            if self._due(config.checkpoint.every):
                await self._save()
            if self._due(config.eval.every):
                await self._evaluate()

    async def _take_step(self, batch: list[Group]) -> bool:
        self._progress.begin("learning")
        began = time.monotonic()
        will_publish = (self._step + 1) % self.config.rollout.sync_interval == 0
        try:
            learned = await self.parts.placement.train(batch, will_publish)
        except EpisodeTooLong as error:
            if not self.parts.proxy:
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
            await self._check_gap(learned, batch[0])
        finally:
            await self._log_step(batch, learned)
        return True

    async def _log_step(self, batch: list[Group], learned: Json) -> None:
        settled, groups = self._source.report(batch, self._step - 1)
        metrics = {
            "step": self._step,
            "policy_version": self._step,
            **settled,
            **learned,
            **self._timing.close_step(len(groups) or len(batch), len(batch)),
        }
        await asyncio.to_thread(self.folder.log_step, metrics, groups)
        self._progress.step = self._step
        self._progress.metrics.append(metrics)

    async def _publish(self) -> None:
        if self._progress.policy_version == self._step:
            return
        if self._sampler.version != self._step:
            await self.parts.placement.publish()
        self._progress.policy_version = self._step
        for callback in list(self._callbacks):
            self._progress.begin("waiting for a weight-sync callback")
            await asyncio.to_thread(_call_back, callback, self._step)

    async def _check_gap(self, learned: Json, group: Group) -> None:
        overdue = self._step - self._last_gap_step >= _PROBE_EVERY
        if learned["logprob_gap"] is None and overdue and self._sampler.version == self._step:
            probe, sampling = (
                Episode("probe", self._step, 0),
                Sampling(Stream.PROBE, self.config.rollout.temperature, _PROBE_TOKENS),
            )
            await self.worker.continue_from(probe, group.scored[0].turns[0].prompt_ids, sampling)
            learned["logprob_gap"] = await self.parts.placement.on_learner(self._learner.gap, probe)
        if learned["logprob_gap"] is not None:
            self._last_gap_step = self._step
        self._health.observe_gap(learned["logprob_gap"])

    async def _evaluate(self) -> None:
        """The learner waits meanwhile, so every reply comes from this step's weights."""
        held_out, evals = self.parts.tasks.held_out, self._progress.evals
        if not held_out or (evals and evals[-1]["step"] == self._step):
            return
        await self._publish()
        self._update_trainer_state()
        groups = await unless_stopped(play_held_out(self.config, self.worker, held_out, self._progress), self._stop)
        await self._sampler.forget_prefixes()  # so that training is the same to the last bit without evals
        for group in groups:
            self._health.observe_failures(group)
        result = {"step": self._step, **summarise(groups)}
        self.folder.log_eval(result)
        evals.append(result)

    async def _save(self) -> None:
        def write_tensors(folder: Path) -> None:
            self._learner.save(folder)
            self.parts.chat.save(folder)

        self._progress.begin("saving a checkpoint")
        state = {
            "config": self.config.model_dump(),
            "tasks": self.parts.fingerprint,
            "collector": self._source.state(),
            "warm_start": self._warm_start,
        }
        save = partial(
            self.folder.checkpoints.save,
            self._step,
            state,
            write_tensors,
            self.config.checkpoint.keep,
            bool(self._warm_start),
        )
        try:
            await asyncio.to_thread(save)
        except Exception as error:
            raise RunError(f"Cannot save a checkpoint in '{self.folder.path}'. {describe(error)}") from error

    def _due(self, every: int) -> bool:
        return every > 0 and self._step % every == 0

    def _update_trainer_state(self) -> None:
        state = self.parts.environment.trainer_state
        state.global_step, state.epoch = self._step, self.parts.curriculum.epochs

    def _summary(self, status: str, reason: str | None = None) -> Json:
        evals = self._progress.evals
        return {
            "status": status,
            "reason": reason,
            "run_dir": str(self.folder.path),
            "step": self._step,
            "seconds": time.monotonic() - self._began,
            "episodes": self._source.counts(),
            "warm_start": self._warm_start,
            "time": self._timing.summary(self.config, self.parts.environment.single_turn),
            "first_eval": evals[0] if evals else None,
            "last_eval": evals[-1] if evals else None,
        }


def _call_back(callback: Callable[[int], object], version: int) -> None:
    try:
        if inspect.iscoroutine(result := callback(version)):
            asyncio.run(result)
    except Exception as error:
        raise RunError(f"A weight-sync callback raised {describe(error)}") from error
