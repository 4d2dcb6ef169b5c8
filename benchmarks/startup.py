"""How long the command takes when it has no model to load."""

from statistics import median

from benchmarks.harness import RLROLLOUT, measure, report

CASES = [
    ("--help", ["--help"], 0, 0.5),
    ("config error", ["train", "quickstart", "rollout.group_sise=4"], 2, 2.0),
    ("dry run", ["train", "quickstart", "--dry-run"], 0, 2.0),
]


def run(scratch):
    for label, arguments, exit_code, limit in CASES:
        seconds = median(measure([RLROLLOUT, *arguments], scratch, exit_code=exit_code).seconds for _ in range(5))
        yield report(label, f"{seconds:.2f} s", f"under {limit} s", seconds < limit)
