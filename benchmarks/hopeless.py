"""How soon a run that cannot learn ends, with SmolLM2-135M-Instruct on the quickstart's tasks."""

from benchmarks.harness import RLROLLOUT, measure, report

REWARDS = {
    "constant": ("[0.5] * len(completions)", "always 0.5"),
    "NaN": ("[float('nan')] * len(completions)", "gave nan"),
    "raising": ("1 / 0", "ZeroDivisionError"),
}


def run(scratch):
    for name, (body, words) in REWARDS.items():
        (scratch / "reward.py").write_text(f"def score(completions): return {body}")
        command = [RLROLLOUT, "train", "quickstart", "env.reward=reward.py:score", f"run.dir={name}"]
        seconds = measure(command, scratch, exit_code=1).seconds
        named = words in (scratch / "output.log").read_text().splitlines()[-1]
        yield report(f"a {name} reward", f"ends in {seconds:.0f} s", "90 s, with the reason", named and seconds <= 90)
