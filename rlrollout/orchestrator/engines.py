"""Places a run's sampler on vLLM, or its sampler and learner on Tinker."""

import shutil
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlrollout.config.environments import ProxyConfig
from rlrollout.config.schema import Config
from rlrollout.envs.tasks import digest
from rlrollout.errors import InputError
from rlrollout.learner.learner import Learner
from rlrollout.model.chat import Chat
from rlrollout.orchestrator.placement import LocalLearner, Placement, Sampler, place_judged_learner
from rlrollout.store.checkpoints import Checkpoint

if TYPE_CHECKING:
    from rlrollout.backends.tinker_service import Service, TinkerSampler


class _FolderLearner(LocalLearner):
    """Its weights are a new folder each time."""

    def __init__(self, local: LocalLearner, outbox: Path) -> None:
        super().__init__(local.learner, local.thread, weights_travel=False)
        self._outbox = outbox

    async def weights(self) -> Any:
        folder = Path(tempfile.mkdtemp(prefix=f"version-{self.version}-", dir=self._outbox))
        await self.call(_write_for_all, folder)
        return folder


def _write_for_all(learner: Learner, folder: Path) -> None:
    """The outbox decides who may read."""
    learner.save_for_sampling(folder)
    for path in (folder, *folder.iterdir()):
        path.chmod(0o755 if path.is_dir() else 0o644)


def _outbox(config: Config, resuming: bool, stack: AsyncExitStack) -> Path:
    shared, prefix = config.backend.weights_dir, f"rlrollout-weights-{digest(str(config.run.dir))}-"
    try:
        for left_by_a_kill in Path(shared or tempfile.gettempdir()).glob(f"{prefix}*") if resuming else ():
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        outbox = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=prefix, dir=shared)))
        outbox.chmod(0o755 if shared else 0o700)
    except OSError as error:
        raise InputError(f"backend.weights_dir: cannot write to '{shared}': {error.strerror}.") from None
    return outbox


async def place_on_vllm(config: Config, chat: Chat, checkpoint: Checkpoint | None, stack: AsyncExitStack) -> Placement:
    from rlrollout.backends.vllm import VllmSampler

    outbox = _outbox(config, checkpoint is not None, stack)
    sampler = VllmSampler(config, chat, lambda episode: learners.gap(episode))
    stack.push_async_callback(sampler.close)
    await sampler.connect()
    local, judge = await place_judged_learner(config, chat, checkpoint, stack)
    learners: LocalLearner = _FolderLearner(local, outbox)
    await sampler.load_weights(await learners.weights(), learners.version)
    return Placement(learners, sampler, True, judge)


async def _connect(config: Config, chat: Chat, stack: AsyncExitStack) -> "Service":
    from rlrollout.backends.tinker_service import Service

    stack.push_async_callback((service := Service(config)).close)
    await service.connect()
    chat.context_limit = min(chat.context_limit, await service.context_limit() or chat.context_limit)
    return service


async def _sampler_of(service: "Service", chat: Chat, client: Any, version: int) -> "TinkerSampler":
    from rlrollout.backends.tinker_service import TinkerSampler

    await (sampler := TinkerSampler(service, chat.stop_ids)).load_weights(client, version)
    return sampler


async def place_on_tinker(
    config: Config, chat: Chat, checkpoint: Checkpoint | None, stack: AsyncExitStack
) -> Placement:
    from rlrollout.backends.tinker_learner import TinkerLearner

    service, judge = await _connect(config, chat, stack), None
    await (learner := TinkerLearner(config, service)).start(checkpoint)
    if isinstance(config.env, ProxyConfig) and config.env.judge == "local":
        judge = await _sampler_of(service, chat, await service.sampling_client(service.start.get("sampler")), 0)
        judge.gives_up = False  # a failed judgement is counted, and the next is tried
    return Placement(learner, await _sampler_of(service, chat, await learner.weights(), learner.version), True, judge)


async def place_tinker_sampler(config: Config, chat: Chat, version: int, stack: AsyncExitStack) -> Sampler:
    service = await _connect(config, chat, stack)
    return await _sampler_of(service, chat, await service.sampling_client(service.start.get("sampler")), version)
