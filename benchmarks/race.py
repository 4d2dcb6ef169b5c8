"""Time to learn, beside TRL: from the first step to the first batch in which 85% of the replies are exact."""

import json
import math
import shutil
from itertools import accumulate
from statistics import median

from benchmarks.harness import ROOT, measure_peer, read_lines, report

SEEDS, GOAL, MOST_STEPS = (0, 1, 2), 0.85, 45
SYSTEM = 'Convert the sentence to one line of JSON in the form {"item": "...", "count": 0, "city": "..."}'
REWARD = """
from difflib import SequenceMatcher

def score(completions, answer, **_):
    replies = [completion[0]["content"].strip() for completion in completions]
    return [(r == a) + SequenceMatcher(None, r, a).ratio() for r, a in zip(replies, answer)]
"""


def until_goal(seconds, successes):
    for steps, (elapsed, share) in enumerate(zip(accumulate(seconds), successes, strict=True), 1):
        if share >= GOAL:
            return elapsed, f"{steps} steps to {share:.0%}"
    return math.inf, f"still at {successes[-1]:.0%} after {len(successes)} steps and {sum(seconds):.0f} s"


def ours(scratch):
    import rlrollout

    with rlrollout.Run(scratch / "config.yaml") as run:
        run.on_weight_sync(lambda _: any(step["success_rate"] >= GOAL for step in run.progress.metrics) and run.stop())
        run.wait()
    steps = read_lines(run.path / "metrics.jsonl")
    shutil.rmtree(run.path)
    return until_goal([step["step_seconds"] for step in steps], [step["success_rate"] for step in steps])


def theirs(scratch):
    _, steps = measure_peer(scratch, MOST_STEPS, "learn")
    return until_goal([step["seconds"] for step in steps], [step["success"] for step in steps])


def run(scratch):
    with (scratch / "tasks.jsonl").open("w") as file:
        for row in read_lines(ROOT / "experiments" / "data" / "orders.jsonl"):
            prompt = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["prompt"]}]
            print(json.dumps(row | {"prompt": prompt}), file=file)
    (scratch / "reward.py").write_text(REWARD)
    times = {ours: [], theirs: []}
    for seed in SEEDS:
        config = {
            "run": {"dir": str(scratch / "run"), "steps": MOST_STEPS, "seed": seed},
            "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct", "device": "cpu", "lora": None},
            "env": {"path": "tasks.jsonl", "reward": "reward.py:score", "success_threshold": 1.99},
            "rollout": {"group_size": 8, "groups_per_step": 4, "max_new_tokens": 28, "max_turns": 1},
            "learner": {"lr": 2e-5},
            "checkpoint": {"every": 0},
            "eval": {"tasks": 0},
        }
        (scratch / "config.yaml").write_text(json.dumps(config))
        for label, side in (("rlrollout", ours), ("TRL", theirs)):
            seconds, words = side(scratch)
            times[side].append(seconds)
            report(f"{label}, seed {seed}", f"{seconds:.0f} s, {words}")
    ratio = median(times[theirs]) / median(times[ours])
    yield report("ratio of medians", f"{ratio:.1f}x", "4x", ratio >= 4)
