"""The quickstart and both projects that `init` writes must learn, on each of three seeds."""

import shutil

from benchmarks.harness import RLROLLOUT, measure, read_lines, report

SEEDS = (0, 1, 2)


def train(config, seed, scratch):
    measured = measure([RLROLLOUT, "train", config, f"run.seed={seed}", "run.dir=run"], scratch)
    evals = read_lines(scratch / "run" / "evals.jsonl")
    shutil.rmtree(scratch / "run")
    before, after, steps = evals[0]["success_rate"], evals[-1]["success_rate"], evals[-1]["step"]
    return (
        before,
        after,
        steps,
        measured.seconds,
        f"{before:.0%} to {after:.0%} in {steps} steps, {measured.seconds:.0f} s",
    )


def run(scratch):
    for seed in SEEDS:
        before, after, _, seconds, figures = train("quickstart", seed, scratch)
        met = before <= 0.2 and after >= 0.9 and seconds <= 300
        yield report(f"quickstart, seed {seed}", figures, "from 20% or less to 90% in 300 s", met)
    measure([RLROLLOUT, "init", "tickets"], scratch)
    for seed in SEEDS:
        before, after, steps, _, figures = train("tickets/config.yaml", seed, scratch)
        met = after - before >= 0.5 and after >= 0.8 and steps <= 80
        yield report(f"init project, seed {seed}", figures, "50 points up and 80% in 80 steps", met)
    for seed in SEEDS:
        before, after, _, seconds, figures = train("parcels", seed, scratch)
        yield report(
            f"parcels, seed {seed}", figures, "40 points up in 600 s", after - before >= 0.4 and seconds <= 600
        )
