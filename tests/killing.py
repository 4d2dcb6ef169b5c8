"""Kills a run at random moments. The tests use it for a few kills, and a benchmark for many."""

import json
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import psutil

_forks = multiprocessing.get_context("forkserver")  # so that each start finds torch imported
_forks.set_forkserver_preload(
    [
        "rlrollout.orchestrator.run",
        "rlrollout.orchestrator.language_loading",
        "transformers.models.llama.modeling_llama",
    ]
)


def _train(config, overrides, ready):
    import rlrollout

    with rlrollout.Run(config, overrides, resume=True) as run:
        run.start()
        while not (run.progress.folder or run.done):
            time.sleep(0.002)
        ready.set()
        run.wait()


def train_and_kill(config, overrides, kills, longest):
    """Most kills fall up to `longest` seconds into training, and a fifth into start-up. Then the run may finish."""
    chance, landed, began = random.Random(0), 0, 0.0
    while True:
        process = _forks.Process(target=_train, args=(str(config), overrides, ready := _forks.Event()))
        process.start()
        if landed < kills:
            if began and chance.random() < 0.2:
                time.sleep(chance.uniform(0.5, 1) * began)
            else:
                start = time.monotonic()
                assert ready.wait(120)
                began = time.monotonic() - start
                time.sleep(chance.uniform(0, longest))
            if process.is_alive():
                children = psutil.Process(process.pid).children(recursive=True)
                os.kill(process.pid, signal.SIGKILL)
                assert not [each for each in psutil.wait_procs(children, 10)[1] if each.status() != "zombie"]
        process.join()
        if process.exitcode != -signal.SIGKILL:
            assert process.exitcode == 0
            return landed
        landed += 1


def record(run):
    """All that a run leaves, but for timings."""

    def lines(path):
        return [{k: v for k, v in json.loads(line).items() if "seconds" not in k} for line in path.open()]

    last = max(Path(run, "checkpoints").glob("step-*"))
    logs = {str(path.relative_to(run)): lines(path) for path in Path(run).rglob("*.jsonl")}
    tensors = {f"{last.name}/{path.name}": path.read_bytes() for path in last.glob("*.safetensors")}
    return logs | tensors | {"counts": json.loads(Path(run, "summary.json").read_text())["episodes"]}


def accounts_for_each_task_once(run, tasks):
    """Each group is whole in the logs, none is skipped, and each pass over the tasks has each of them once."""
    left = record(run)
    episodes = [each for name, lines in left.items() if name.startswith("episodes/") for each in lines]
    task_of = {each["group"]: each["task_id"] for each in episodes}
    order = [task_of.get(number) for number in range(len(task_of))]
    passes = [order[first : first + tasks] for first in range(0, len(order), tasks)]
    members = {(each["group"], each["member"]) for each in episodes}
    whole = len(members) == len(episodes) == left["counts"]["started"] and len(episodes) % len(task_of) == 0
    return whole and None not in order and all(len(set(each)) == len(each) for each in passes)
