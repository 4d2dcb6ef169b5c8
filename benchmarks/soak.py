"""Half an hour of training on a tiny model, with an environment server that fails, stalls and is killed."""

import json
import os
import subprocess
import time
from collections import Counter
from statistics import median

import psutil

from benchmarks.harness import RLROLLOUT, free_port, read_lines, report, save_tiny_model

MINUTES, KILL_EVERY = 30, 90
ENVIRONMENT = """
import os, random, time

class Env:
    def reset(self, seed):
        self.turns = 0
        return f"task {seed}"

    def step(self, action):
        trouble = random.random()
        if trouble < 0.01:
            raise ConnectionError("flaky")
        if trouble < 0.011:
            os._exit(1)
        time.sleep(5 if trouble < 0.012 else random.expovariate(10))
        self.turns += 1
        return "go on " * random.randrange(1, 9), random.random(), self.turns == 3
"""


def usage(process):
    family = [process, *process.children(recursive=True)]
    return sum(each.memory_info().rss for each in family) / 1e6, sum(each.num_fds() for each in family)


def run(scratch):
    def start(*arguments):
        return subprocess.Popen([RLROLLOUT, *arguments], cwd=scratch, env=one_thread, stdout=log, stderr=log)

    port, one_thread, samples = free_port(), os.environ | {"OMP_NUM_THREADS": "1"}, []
    (scratch / "env.py").write_text(ENVIRONMENT)
    (scratch / "server.yaml").write_text("env: {target: 'env.py:Env', pool_size: 16}")
    config = {
        "run": {"dir": "run", "steps": 10**6},
        "model": {"name": str(save_tiny_model(scratch / "model"))},
        "env": {"url": f"http://127.0.0.1:{port}", "pool_size": 16, "step_timeout": 2},
        "rollout": {"group_size": 4, "groups_per_step": 2, "max_new_tokens": 8},
        "eval": {"tasks": 16},
    }
    (scratch / "config.yaml").write_text(json.dumps(config))
    with (scratch / "output.log").open("w") as log:
        trainer = start("train", "config.yaml")
        while len(samples) < MINUTES * 60 / KILL_EVERY and trainer.poll() is None:
            server = start("serve-env", "server.yaml", "--port", str(port))
            time.sleep(KILL_EVERY)
            samples.append(usage(psutil.Process(trainer.pid)))
            if len(samples) == MINUTES * 60 // KILL_EVERY:
                trainer.terminate()
                trainer.wait()
            server.kill()
            server.wait()
    (summary,) = read_lines(scratch / "run" / "summary.json")
    logged = Counter(e["status"] for file in (scratch / "run" / "episodes").glob("*.jsonl") for e in read_lines(file))
    adds_up = Counter(summary["episodes"]) == logged + Counter(started=logged.total())
    figures = f"{summary['status']} at step {summary['step']}, {summary['episodes']} {summary['reason'] or ''}"
    yield report("episodes", figures, "they add up", adds_up and summary["status"] == "stopped")
    for place, (name, slack) in enumerate([("memory, MB", 1.03), ("open files", 1.1)]):
        early, late = (median(sample[place] for sample in part) for part in (samples[2:5], samples[-3:]))
        yield report(name, f"{early:.0f} near minute 6, {late:.0f} at the end", "flat", late <= slack * early)
