"""The Gymnasium experiments, and PPO's environment steps a second beside Stable-Baselines3 and RLlib."""

import shutil
from statistics import median

from benchmarks.harness import PEER_PYTHON, RLROLLOUT, ROOT, measure, read_lines, report

ONE_THREAD = {"OMP_NUM_THREADS": "1"}
LIKE_THE_PEERS = [
    *("run.steps=160", "rollout.env_steps=256", "control.gamma=0.98", "control.gae_lambda=0.8"),
    *("learner.epochs=20", "learner.lr=1e-3", "learner.schedule=constant"),
]
TARGETS = {"Stable-Baselines3": 2, "RLlib": 4}


def train(scratch, *arguments, environment=None):
    shutil.rmtree(scratch / "run", ignore_errors=True)
    seconds = measure([RLROLLOUT, "train", *arguments, "run.dir=run"], scratch, environment=environment).seconds
    return seconds, read_lines(scratch / "run" / "evals.jsonl"), read_lines(scratch / "run" / "metrics.jsonl")


def run(scratch):
    yield from learning(scratch)
    yield from speed(scratch)


def learning(scratch):
    for seed in range(5):
        seconds, evals, _ = train(scratch, "cartpole", f"run.seed={seed}")
        reached = evals[-1]["reward_mean"]
        met = reached >= 475 and seconds <= 10
        yield report(f"cartpole, seed {seed}", f"a return of {reached:.0f} in {seconds:.1f} s", "475 in 10 s", met)
    for name in ("pendulum", "signals"):
        seconds, evals, _ = train(scratch, name)
        before, after = (f"{each['reward_mean']:.1f} ({each['success_rate']:.0%})" for each in (evals[0], evals[-1]))
        met = evals[-1]["success_rate"] >= 0.9
        yield report(name, f"a return of {before} to {after} in {seconds:.0f} s", "90% successes", met)


def speed(scratch):
    speeds = {name: [] for name in ("rlrollout", *TARGETS)}
    for seed in range(3):
        settings = [f"run.seed={seed}", *LIKE_THE_PEERS, "eval.tasks=0"]
        steps = train(scratch, "cartpole", *settings, environment=ONE_THREAD)[2]
        speeds["rlrollout"].append(steps[-1]["env_steps_total"] / sum(step["step_seconds"] for step in steps))
        for peer in TARGETS:
            measure([PEER_PYTHON, ROOT / "benchmarks" / "control_peer.py", peer, seed], scratch, environment=ONE_THREAD)
            speeds[peer].append(float((scratch / "speed.txt").read_text()))
    report("rlrollout", f"{(ours := median(speeds['rlrollout'])):.0f} steps/s")
    for peer, target in TARGETS.items():
        ratio = ours / median(speeds[peer])
        yield report(peer, f"{median(speeds[peer]):.0f} steps/s, so {ratio:.1f}x", f"{target}x", ratio >= target)
