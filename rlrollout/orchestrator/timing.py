"""Where a run's wall time goes, and which setting would help."""

import time
from collections import Counter
from statistics import fmean

from rlrollout.config.schema import Config
from rlrollout.types import Json


class Timing:
    """Splits each step into four parts that add up to it. Work that overlaps the learner's costs nothing."""

    def __init__(self) -> None:
        self.step: Counter[str] = Counter()
        self._totals: Counter[str] = Counter()
        self._groups_a_useful_one: list[float] = []
        self._last = time.monotonic()

    def restart(self) -> None:
        self._last = time.monotonic()

    def add(self, part: str, seconds: float) -> None:
        self.step[part] += seconds  # type: ignore[assignment]

    def close_step(self, useful_share: float | None) -> Json:
        now = time.monotonic()
        parts: Json = {part: float(self.step[part]) for part in ("sample", "env", "learn")}
        parts["wait"] = max(0.0, now - self._last - sum(parts.values()))
        self._totals.update(parts)
        self._groups_a_useful_one.append(1 / (useful_share or 1))
        self.step.clear()
        self._last = now
        return {f"{part}_seconds": seconds for part, seconds in parts.items()} | {"step_seconds": sum(parts.values())}

    def summary(self, config: Config, single_turn: bool) -> Json | None:
        if not self._totals:
            return None
        ((largest, _),) = self._totals.most_common(1)
        name, advice = self._diagnose(largest, config, single_turn)
        shares = {part: seconds / self._totals.total() for part, seconds in self._totals.items()}
        return {"shares": shares, "bottleneck": name, "share": shares[largest], "advice": advice}

    def _diagnose(self, part: str, config: Config, single_turn: bool) -> tuple[str, str]:
        rollout = config.rollout
        staleness = f"rollout.max_staleness from {rollout.max_staleness}"
        if config.env.kind == "gymnasium" and part != "wait":
            if part == "learn":
                return "learning", "Lower learner.epochs, or raise control.minibatch_steps."
            return "the environment", "Raise env.pool_size, or ray.workers."
        if part == "learn":
            if config.learner.epochs > 1 or config.learner.kl_coef:
                return "learning", "Each of learner.epochs above 1, and learner.kl_coef, costs a further pass."
            lora = "" if config.model.lora else ", or set model.lora.rank=16"
            return "learning", f"Lower rollout.max_new_tokens or rollout.groups_per_step{lora}."
        if part == "wait":
            return (
                "waiting for evals, checkpoints and callbacks",
                "Raise eval.every or checkpoint.every, or lower eval.tasks.",
            )
        if config.env.kind == "proxy":
            return "serving and waiting for feedback", "Lower rollout.groups_per_step for more frequent steps."
        name = "sampling" if part == "sample" else "the environment"
        if fmean(self._groups_a_useful_one) > 2:
            return (
                name,
                "Most groups had equal rewards. Give harder tasks or partial credit, or lower rollout.max_refills.",
            )
        if part == "sample":
            return name, f"Raise {staleness} for fuller decode batches, or lower rollout.max_new_tokens."
        return name, f"Raise {staleness}, and {'env.reward_workers' if single_turn else 'env.pool_size'} with it."
