"""`rlrollout check`: plays a few groups, saves nothing, and says whether a run could learn."""

import resource
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import fmean, pstdev

from rlrollout.config.loading import ConfigSource, load_config
from rlrollout.config.schema import Config
from rlrollout.errors import InputError
from rlrollout.orchestrator.health import MASTERED_SHARE, explain_equal_rewards, limit_advice
from rlrollout.orchestrator.loading import load_trainee
from rlrollout.orchestrator.metrics import commonest_errors, entropy, mean
from rlrollout.orchestrator.plan import Plan, with_checkpoints
from rlrollout.orchestrator.progress import Progress
from rlrollout.store.run_folder import RunFolder
from rlrollout.types import Episode, Group, Json

_SHOWN_EPISODES = 3


async def check_learning(source: ConfigSource, overrides: Sequence[str], count: int, progress: Progress) -> Json:
    config = with_checkpoints(load_config(source, overrides))
    if config.env.kind == "proxy":
        raise InputError("A proxy learns from its clients, so it has no groups to play. Use train --dry-run.")
    async with AsyncExitStack() as stack:
        scratch = RunFolder(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlrollout-check-"))))
        trainee, _ = await load_trainee(Plan(config, "check", None, scratch, False, True), progress, stack)
        progress.model_ready = True
        trial = await trainee.try_out(count)
        progress.begin("timing an update")
        began = time.monotonic()
        if trial.batch is not None:
            await trainee.train(trial.batch, will_publish=False)  # on weights that are thrown away
        step_seconds = trial.sampling_seconds + (time.monotonic() - began) * trial.batches_in_a_step
    episodes = [episode for group in trial.groups for episode in group.episodes]
    scored = [episode for group in trial.groups for episode in group.scored]
    rewards = [episode.reward or 0.0 for episode in scored]
    can_learn, verdict = _verdict(config, trial.groups, episodes, trial.useful)
    return {
        "can_learn": can_learn,
        "verdict": verdict,
        "warnings": _warnings(config, episodes),
        "groups": len(trial.groups),
        "useful_groups": trial.useful,
        "episodes": len(episodes),
        "failed": len(episodes) - len(scored),
        "errors": commonest_errors(episodes),
        "reward_mean": mean(rewards),
        "reward_range": [min(rewards), max(rewards)] if rewards else None,
        "reward_spread": mean(pstdev(group.rewards) for group in trial.groups if group.rewards),
        "success_rate": mean(episode.success for episode in scored),
        "truncated_share": mean(episode.truncated for episode in scored),
        "entropy": entropy(scored),
        **_peak_memory(),
        "step_seconds": None if trial.batch is None else step_seconds,
        "run_seconds": None if trial.batch is None else step_seconds * config.run.steps,
        "samples": list(map(_transcript, _best_middle_and_worst(scored or episodes))),
    }


def _verdict(config: Config, groups: list[Group], episodes: list[Episode], useful: int) -> tuple[bool | None, str]:
    """None means that these groups cannot tell."""
    if useful:
        return True, f"It can learn: {useful} of {len(groups)} groups give a gradient."
    if all(len(group.scored) < 2 for group in groups):
        reason = next((episode.reason for episode in episodes if episode.reason), "No episode ended.")
        return False, f"It cannot learn: no group could be scored. {reason}"
    if fmean(episode.success for episode in episodes) >= MASTERED_SHARE:
        if any(group.task.tier for group in groups):
            return None, "The model solves the first tier already, so a run would move on to the next."
        return False, "There is nothing to learn: the model solves these tasks already. Give it harder ones."
    words = f"in each of {len(groups)} groups, {explain_equal_rewards(config, episodes)}"
    if config.warm_start.enabled:
        return None, f"This is the model before its warm start, which may change everything: {words}"
    return False, f"It is unlikely to learn: {words} For rare successes, look further with --groups."


def _warnings(config: Config, episodes: list[Episode]) -> list[str]:
    warnings = []
    if (cut := fmean([episode.limit is not None for episode in episodes] or [0])) > 0.5:
        warnings.append(f"{cut:.0%} of episodes are cut short. {limit_advice(config, [e.limit for e in episodes])}")
    if failed := sum(episode.reward is None for episode in episodes):
        warnings.append(f"{failed} of {len(episodes)} episodes failed, and would not be trained on.")
    return warnings


def _best_middle_and_worst(episodes: list[Episode]) -> list[Episode]:
    ranked = sorted(episodes, key=lambda episode: -(episode.reward or 0.0))
    places = {round(number * (len(ranked) - 1) / (_SHOWN_EPISODES - 1)) for number in range(_SHOWN_EPISODES)}
    return [ranked[place] for place in sorted(places)] if ranked else []


def _transcript(episode: Episode) -> Json:
    turns = [{"prompt": turn.prompt, "text": turn.text} for turn in episode.turns]
    return {"task_id": episode.task_id, "reward": episode.reward, "success": episode.success, "turns": turns}


def _peak_memory() -> Json:
    """Of this process. Ray's actors have their own."""
    import torch

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    on_gpu = torch.cuda.max_memory_reserved() / 1e9 if torch.cuda.is_initialized() else None
    return {"peak_memory_gb": peak / 1e9, "peak_gpu_memory_gb": on_gpu}
