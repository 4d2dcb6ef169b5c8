"""Seconds per optimiser step on a CPU, beside TRL's best settings."""

import json
import random
from statistics import fmean

from benchmarks.harness import PEER_PYTHON, RLROLLOUT, ROOT, measure, read_lines, report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = (
    "You operate a cloud account through the AWS command line. Reply with exactly one aws command and nothing else. "
    * 4
)
REWARD = "import random\n\ndef score(completions, **_):\n    return [random.random() for _ in completions]\n"
PEER_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}
TIMED_STEPS, TIMED_PEER_STEPS = 8, 3


def write_workload(scratch):
    with (scratch / "tasks.jsonl").open("w") as file:
        for number in random.Random(0).sample(range(100, 1000), 200):
            request = f"Create an S3 bucket named logs-{number} in region us-east-1 and explain."
            prompt = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": request}]
            print(json.dumps({"prompt": prompt}), file=file)
    (scratch / "reward.py").write_text(REWARD)
    config = {
        # The first step samples two batches and the last samples none, so neither is timed.
        "run": {"dir": "run", "steps": TIMED_STEPS + 2},
        "model": {"name": MODEL, "device": "cpu"},
        "env": {"path": "tasks.jsonl", "reward": "reward.py:score"},
        "rollout": {"group_size": 8, "groups_per_step": 4, "max_new_tokens": 32},
        # TRL's default rate. A higher one would let random rewards change the replies' length.
        "learner": {"lr": 1e-6},
        "checkpoint": {"every": 0},
        "eval": {"tasks": 0},
    }
    (scratch / "config.yaml").write_text(json.dumps(config))


def run(scratch):
    write_workload(scratch)
    ours = measure([RLROLLOUT, "train", "config.yaml"], scratch)
    steps = read_lines(scratch / "run" / "metrics.jsonl")[1:-1]
    seconds, tokens = (fmean(step[key] for step in steps) for key in ("step_seconds", "tokens_trained"))
    peer = measure(
        [PEER_PYTHON, ROOT / "benchmarks" / "trl_peer.py", TIMED_PEER_STEPS + 1], scratch, environment=PEER_ALLOCATOR
    )
    peer_steps = read_lines(scratch / "peer.jsonl")[1:]
    peer_seconds, peer_tokens = (fmean(step[key] for step in peer_steps) for key in ("seconds", "tokens"))
    report("TRL", f"{peer_seconds:.2f} s a step, {peer_tokens:.0f} reply tokens, peak {peer.peak_gb:.1f} GB")
    figures = f"{seconds:.2f} s a step, {tokens:.0f} reply tokens, peak {ours.peak_gb:.1f} GB"
    yield report("rlrollout", figures, "under 5 GB", ours.peak_gb < 5)
    yield report("ratio", f"{peer_seconds / seconds:.1f}x", "3x", peer_seconds / seconds >= 3)
