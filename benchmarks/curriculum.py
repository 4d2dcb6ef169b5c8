"""Episodes needed to master a tiered task, with the curriculum and with uniform sampling."""

import shutil
from contextlib import suppress
from statistics import median

from benchmarks.harness import read_lines, report, save_tiny_model

SEEDS, GOAL, MOST_EPISODES = (0, 1, 2), 0.8, 24_000
# A lock with as many pins as its tier. Each pin shows a digit from 0 to 3, and wants a reply of that class.
ENVIRONMENT = """
import random

class Lock:
    def reset(self, seed, tier):
        self.pins = random.Random(seed).choices(range(4), k=tier)
        return str(self.pins[-1])

    def step(self, reply):
        if sum(reply.encode()) % 4 != self.pins.pop():
            return "", 0.0, True
        return (str(self.pins[-1]), 0.0, False) if self.pins else ("", 1.0, True)
"""


def episodes_to_goal(config, strategy, seed, folder):
    import rlrollout

    with rlrollout.Run(config, [f"curriculum.strategy={strategy}", f"run.seed={seed}", f"run.dir={folder}"]) as run:
        progress = run.progress
        run.on_weight_sync(lambda _: progress.evals[-1]["success_rate"] >= GOAL and run.stop())
        run.on_weight_sync(lambda _: sum(step["episodes"] for step in progress.metrics) >= MOST_EPISODES and run.stop())
        with suppress(rlrollout.RunError):  # a run that collapses is charged for the episodes that it took
            run.wait()
    evals, metrics = read_lines(folder / "evals.jsonl"), read_lines(folder / "metrics.jsonl")
    shutil.rmtree(folder)
    reached = next((each for each in evals if each["success_rate"] >= GOAL), evals[-1])
    episodes = sum(step["episodes"] for step in metrics[: reached["step"]])
    top = [list(each["by_tier"].values())[-1]["success_rate"] for each in (evals[0], reached)]
    figures = f"{episodes:,} episodes to {reached['success_rate']:.0%}; top tier {top[0]:.0%} to {top[1]:.0%}"
    report(f"{strategy}, seed {seed}", figures)
    return episodes


def run(scratch):
    (scratch / "env.py").write_text(ENVIRONMENT)
    config = {
        "run": {"steps": MOST_EPISODES},
        "model": {"name": str(save_tiny_model(scratch / "model")), "dtype": "float32", "chat_template": False},
        "env": {"target": f"{scratch}/env.py:Lock", "tiers": [1, 2, 4, 6, 8]},
        "rollout": {"max_new_tokens": 1, "max_fruitless_groups": 1000},
        "learner": {"lr": 1e-3},
        "checkpoint": {"every": 0},
        "eval": {"every": 5, "tasks": 100},
    }
    tiered, uniform = (
        median(episodes_to_goal(config, strategy, seed, scratch / "run") for seed in SEEDS)
        for strategy in ("tiered", "uniform")
    )
    yield report("ratio of medians", f"{tiered / uniform:.2f}", "half the episodes", tiered <= uniform / 2)
