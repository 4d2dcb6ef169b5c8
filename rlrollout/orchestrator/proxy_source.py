"""Live conversations as the loop's source of batches."""

import asyncio
from collections import Counter
from contextlib import suppress
from pathlib import Path

from rlrollout.addresses import http_url
from rlrollout.config.environments import ProxyConfig
from rlrollout.config.schema import Config
from rlrollout.errors import InputError, RlrolloutError
from rlrollout.model.chat import Chat
from rlrollout.orchestrator.health import Health
from rlrollout.orchestrator.metrics import step_metrics
from rlrollout.orchestrator.placement import Placement, Sampler
from rlrollout.orchestrator.progress import Progress
from rlrollout.orchestrator.proxy_parts import ProxyParts
from rlrollout.proxy import scripted
from rlrollout.proxy.completions import Completions
from rlrollout.proxy.ledger import Ledger
from rlrollout.proxy.server import Server
from rlrollout.proxy.turns import Turns
from rlrollout.proxy.voting import LocalJudge
from rlrollout.store.conversation_log import ConversationLog
from rlrollout.store.run_folder import RunFolder
from rlrollout.types import Group, Json


class ProxySource:
    def __init__(
        self,
        config: Config,
        parts: ProxyParts,
        chat: Chat,
        placement: Placement,
        folder: RunFolder,
        health: Health,
        progress: Progress,
    ) -> None:
        assert isinstance(config.env, ProxyConfig)
        self._config, self._env, self._parts, self._chat, self._placement = config, config.env, parts, chat, placement
        self._health, self._progress, self._log = health, progress, ConversationLog(folder)
        self._ledger = Ledger(self._log, config.env.record, placement.learners.version)
        judge, self._earlier_turns_usable = parts.judge, True
        if placement.judge:
            judge = LocalJudge(config.env, chat, placement.judge, self._longest(placement.judge), config.run.seed)
        self._turns = Turns(config, chat, judge, self._ledger, self._observe)
        progress.waiting_for = "feedback"
        self._log.on_failure = self._turns.fail
        self._server: Server | None = None
        self._client: asyncio.Task[None] | None = None
        self.next_batch, self.settle_batch = self._turns.next_batch, self._turns.settle_batch
        self.counts = self._turns.counts

    def restore(self, state: Json, keep_ready: bool) -> None:
        self._ledger.closed, self._turns.next_id = Counter(state["counts"]), state["next_group"]
        self._earlier_turns_usable = state["settings"] == self.state()["settings"]

    async def start(self) -> None:
        config, parts, sampler = self._config, self._parts, self._placement.sampler
        for record in self._log.take_unfinished():
            self._turns.carry_over(record, sampler.version, self._earlier_turns_usable)
        limits = [self._longest(sampler), config.rollout.max_tokens]
        completions = Completions(config, self._chat, sampler, self._turns, min(filter(None, limits)))
        name = Path(config.model.name).name if Path(config.model.name).is_absolute() else config.model.name
        self._server = Server(completions, self._turns, name, parts.key)
        assert parts.port
        try:
            await self._server.listen(parts.port)
        except OSError as error:
            raise InputError(f"env.port: cannot listen on port {self._env.port}: {error.strerror}.") from None
        url = http_url(self._env.host, parts.port.getsockname()[1]) + "/v1"
        self._progress.url, self._progress.serving = url, self._server.status
        self._client = asyncio.create_task(self._play_client(url))

    def report(self, batch: list[Group], trained_version: int) -> tuple[Json, list[Group]]:
        figures = step_metrics(batch, batch, trained_version) | self._ledger.close_step()
        return figures | {"queue_depth": self._turns.queue_depth}, []

    def state(self) -> Json:
        settings = [self._env.method, self._config.rollout.temperature]
        return {"counts": dict(self._ledger.closed), "next_group": self._turns.next_id, "settings": settings}

    async def halt(self) -> None:
        if self._client and self._client.cancel():
            with suppress(asyncio.CancelledError):
                await self._client
        if self._server:
            await self._server.close()
        await self._turns.halt()

    def leftovers(self) -> list[Group]:
        self._turns.write_pending()
        return []

    def _longest(self, sampler: Sampler) -> int:
        return min(self._chat.context_limit, sampler.longest or self._chat.context_limit)

    async def _play_client(self, url: str) -> None:
        try:
            if self._parts.client and self._env.client:
                await self._parts.client.call(scripted.play, self._env.client, url)
        except RlrolloutError as error:
            self._turns.fail(error)

    def _observe(self, group: Group) -> None:
        self._health.observe_outcomes(group)
        self._progress.recent_groups.append((group.task.id, list(map(self._ledger.recordable, group.episodes))))
