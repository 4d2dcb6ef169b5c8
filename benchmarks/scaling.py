"""Episodes a second from one Ray worker and from four, each with the same number of slow environments."""

import json
import time

from benchmarks.harness import report, save_tiny_model

ENVIRONMENTS, TURNS, DELAY, WARM_STEPS = 16, 2, 1.0, 2
ENVIRONMENT = f"""
import random, time

class Env:
    def reset(self, seed):
        self.turns = 0
        return "go"

    def step(self, action):
        time.sleep({DELAY})
        self.turns += 1
        return "on", random.random(), self.turns == {TURNS}
"""


def measure_workers(scratch, workers, steps):
    """Episodes a second, and the CPU seconds that a group costs the run's own process outside learning."""
    import rlrollout

    marks = []
    settings = [f"ray.workers={workers}", f"run.steps={steps}", f"run.dir={scratch / str(workers)}"]
    with rlrollout.Run(scratch / "config.yaml", settings) as run:
        run.on_weight_sync(lambda _: marks.append(time.process_time()))
        run.wait()
    counted = run.progress.metrics[WARM_STEPS:]
    episodes, seconds, learning = (
        sum(s[key] for s in counted) for key in ("episodes", "step_seconds", "learn_seconds")
    )
    return episodes / seconds, (marks[-1] - marks[WARM_STEPS - 1] - learning) / (episodes / 8)


def run(scratch):
    import torch

    torch.set_num_threads(1)
    (scratch / "env.py").write_text(ENVIRONMENT)
    config = {
        "model": {"name": str(save_tiny_model(scratch / "model"))},
        "env": {"target": "env.py:Env", "pool_size": ENVIRONMENTS},
        "rollout": {"groups_per_step": 8, "max_new_tokens": 4, "max_staleness": 2},
        "checkpoint": {"every": 0},
        "eval": {"tasks": 0},
    }
    (scratch / "config.yaml").write_text(json.dumps(config))
    (one, _), (four, cost) = measure_workers(scratch, 1, 5), measure_workers(scratch, 4, 14)
    report("a group costs the run", f"{1000 * cost:.1f} ms of CPU")
    figures = f"{four:.1f} against {one:.1f} episodes/s, {four / one:.2f}x"
    yield report("four workers against one", figures, "3.5x", four / one >= 3.5)
