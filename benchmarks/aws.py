"""The `aws` experiment: the untrained model, the warm start and RL, on the same held-out tasks."""

import json
import subprocess

from benchmarks.harness import RLROLLOUT, measure, read_lines, report


def figures(result):
    parts = {"all": result, **result["by_tier"], "unseen": result["unseen"]}
    return "; ".join(
        "{} {:.0%} ({:.0%} to {:.0%}) of {}".format(name, part["success_rate"], *part["success_ci"], part["tasks"])
        for name, part in parts.items()
    )


def run(scratch):
    minutes = measure([RLROLLOUT, "train", "aws", "run.dir=run"], scratch).seconds / 60
    warm, *_, last = read_lines(scratch / "run" / "evals.jsonl")
    report("warm start", figures(warm))
    report("after RL", figures(last))
    report("untrained", figures(json.loads(subprocess.check_output([RLROLLOUT, "eval", "aws", "--json"]))))
    gain = last["success_rate"] - warm["success_rate"]
    met = gain >= 0.25 and last["success_rate"] >= 0.85 and minutes <= 30
    yield report("RL adds", f"{100 * gain:.0f} points in {minutes:.1f} min", "25 points, to 85%, in 30 min", met)
