"""Figures as short text."""

from collections.abc import Callable
from typing import Any

from rlrollout.orchestrator.progress import Progress
from rlrollout.types import Json


def figure(value: float | None, spec: str = ".3f") -> str:
    if value is not None and abs(value) >= 1000 and spec.endswith("f") and spec != ".0f":
        spec = ".2g"
    return "-" if value is None else format(value, spec)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    minutes, rest = divmod(round(seconds), 60)
    return (
        f"{minutes // 60}h{minutes % 60:02d}m" if minutes >= 60 else f"{minutes}m{rest:02d}s" if minutes else f"{rest}s"
    )


def success(result: Json) -> str:
    low, high = result["success_ci"]
    return f"{result['success_rate']:.1%} (95% CI {low:.1%} to {high:.1%})"


def throughput(steps: list[Json]) -> float | None:
    return (
        sum(step["tokens_sampled"] for step in steps) / sum(step["step_seconds"] for step in steps) if steps else None
    )


def activity(progress: Progress) -> str:
    if progress.total:
        return f"{progress.activity}: {progress.done} of {progress.total} {progress.unit}"
    if progress.activity == "waiting for rollouts" and progress.groups_running + progress.groups_ready:
        running, ready = progress.groups_running, progress.groups_ready
        return f"{progress.activity}: {running} groups sampling, acting or being scored, {ready} ready"
    if progress.serving and (status := progress.serving())["paused"]:
        return f"training is paused; {serving(status)}"
    return progress.activity + (f"; {serving(status)}" if progress.serving else "")


def serving(status: Json) -> str:
    waiting = status["waiting_for"]
    return (
        f"{status['requests']} requests; {waiting['feedback']} turns await feedback, "
        f"{waiting['judge']} the judge, {waiting['learner']} the learner"
    )


def step_line(metrics: Json, progress: Progress) -> str:
    extras: dict[str, Callable[[Any], str]] = {"curriculum": curriculum, "workers": workers}
    return (
        f"step {metrics['step']}/{progress.steps}  reward {figure(metrics['reward_mean'])}"
        f"  success {figure(metrics['success_rate'], '.0%')}  grad {figure(metrics['grad_norm'], '.3g')}"
        f"  useful {figure(metrics.get('useful_group_share'), '.0%')}"
        f"  truncated {figure(metrics['truncated_share'], '.0%')}"
        f"  errors {metrics['episodes_failed']}  staleness {metrics['staleness_max']}"
        f"  version {metrics['policy_version']}  queue {metrics['queue_depth']}"
        f"  gap {figure(metrics['logprob_gap'], '.2g')}"
        f"  {figure(throughput([metrics]), '.0f')} {progress.sampled_unit}/s"
        f"  {metrics['step_seconds']:.1f}s  {duration(progress.seconds_left)} left"
    ) + "".join(f"  {words(metrics[key])}" for key, words in extras.items() if key in metrics)


def workers(status: list[Json]) -> str:
    return f"{sum(worker['state'] == 'healthy' for worker in status)} of {len(status)} workers healthy"


def curriculum(stats: Json) -> str:
    tier = f"tier {stats['tier']} ({stats['tier_number']} of {stats['tiers']})" if stats["tier"] else "success"
    return f"{tier} at {stats['tier_success_rate']:.0%}, {stats['mastered']} mastered, {stats['due']} due"


def eval_line(result: Json) -> str:
    return (
        f"eval at step {result['step']}  success {success(result)}  reward {figure(result['reward_mean'])}"
        f"  episodes {result['episodes']}  failed {result['failed']}"
    ) + "".join(f"  {tier}: {part['success_rate']:.0%}" for tier, part in result.get("by_tier", {}).items())
