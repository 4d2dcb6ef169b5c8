"""`report` on a run of 100,000 episodes: a short real run, repeated."""

import json

from benchmarks.harness import RLROLLOUT, measure, read_lines, report, save_tiny_model
from benchmarks.workloads import REWARD, WORDS

EPISODES = 100_000


def run(scratch):
    (scratch / "reward.py").write_text(REWARD)
    rows = (json.dumps({"prompt": f"{number} {WORDS}"[:400]}) for number in range(200))
    (scratch / "tasks.jsonl").write_text("\n".join(rows))
    (scratch / "config.yaml").write_text(
        f"run: {{dir: run, steps: 5}}\nmodel: {{name: {save_tiny_model(scratch / 'model')}}}\n"
        "env: {path: tasks.jsonl, reward: 'reward.py:score'}\nrollout: {max_new_tokens: 128}"
    )
    measure([RLROLLOUT, "train", "config.yaml"], scratch)
    folder, real = scratch / "run", read_lines(scratch / "run" / "metrics.jsonl")
    texts = [(folder / "episodes" / f"step-{step['step']:06d}.jsonl").read_text() for step in real]
    with (folder / "metrics.jsonl").open("a") as metrics:
        for step in range(6, EPISODES // real[0]["episodes"] + 1):
            like = real[step % 5]
            print(json.dumps(like | {"step": step}), file=metrics)
            text = texts[step % 5].replace(f'{{"step": {like["step"]},', f'{{"step": {step},')
            (folder / "episodes" / f"step-{step:06d}.jsonl").write_text(text)
    seconds, size = (
        measure([RLROLLOUT, "report", "run"], scratch).seconds,
        (folder / "report.html").stat().st_size / 1e6,
    )
    yield report(f"{EPISODES:,} episodes", f"{seconds:.1f} s, {size:.1f} MB", "10 s, 10 MB", seconds < 10 and size < 10)
