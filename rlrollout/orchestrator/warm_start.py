"""The supervised stage before step 0."""

import asyncio
import logging
import math
import time
from random import Random

from rlrollout.config.schema import Config
from rlrollout.curriculum.choice import choose_for_demonstration
from rlrollout.envs.base import Environment
from rlrollout.envs.transcripts import Transcript
from rlrollout.errors import RunError
from rlrollout.model.chat import Chat
from rlrollout.orchestrator.placement import Learners
from rlrollout.orchestrator.progress import Progress
from rlrollout.rollout.demonstrations import encode_transcript, play_solutions
from rlrollout.types import Episode, Json, Task

logger = logging.getLogger(__name__)

_RATE_FACTOR = 5  # imitation takes larger steps than RL


async def gather_examples(
    config: Config,
    environment: Environment,
    chat: Chat,
    tasks: list[Task],
    transcripts: list[Transcript],
    progress: Progress,
) -> list[Episode]:
    def count_one() -> None:
        progress.done += 1

    examples = await asyncio.to_thread(lambda: [encode_transcript(chat, each) for each in transcripts])
    chosen = choose_for_demonstration(config, tasks)
    progress.begin("playing reference solutions", len(chosen))
    return examples + await play_solutions(config, environment, chat, chosen, count_one)


async def imitate(config: Config, learners: Learners, examples: list[Episode], progress: Progress) -> Json:
    """Trains what will be version 0, and returns the stage's figures."""
    settings, began = config.warm_start, time.monotonic()
    rate, size = settings.lr or min(1e-3, _RATE_FACTOR * learners.rate), settings.batch_size
    updates = settings.epochs * math.ceil(len(examples) / size)
    progress.begin("warm start", updates, "updates")
    random, losses = Random(config.run.seed), []
    for epoch in range(1, settings.epochs + 1):
        order, epoch_losses = random.sample(examples, len(examples)), []
        for first in range(0, len(order), size):
            share = min(1 - progress.done / updates, (progress.done + 1) / (1 + updates / 20))
            loss = await learners.imitate(order[first : first + size], rate * share)
            if loss is None:
                raise RunError("A gradient of the warm start was not finite. Lower warm_start.lr.")
            epoch_losses.append(loss)
            progress.done += 1
        losses.append(sum(epoch_losses) / len(epoch_losses))
        logger.info(f"warm start epoch {epoch}/{settings.epochs}  loss {losses[-1]:.4f}  examples {len(examples)}")
    await learners.start_afresh()
    return {
        "examples": len(examples),
        "tokens": sum(example.sampled_tokens for example in examples),
        "updates": updates,
        "lr": rate,
        "loss_by_epoch": losses,
        "seconds": time.monotonic() - began,
    }
