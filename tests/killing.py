"""Kills a run at random moments. The tests use it for a few kills, and a benchmark for many."""

import json
import multiprocessing
import os
import random
import signal
import time
from contextlib import suppress
from functools import partial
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


def _train(config, overrides, steps_taken, variables=()):
    import rlrollout

    os.environ.update(variables)
    with rlrollout.Run(config, overrides, resume=True) as run:
        run.start()
        while not run.done:
            steps_taken.value = len(run.progress.metrics) if run.progress.folder else -1
            time.sleep(0.005)


def train_and_kill(config, overrides, kills, most_steps):
    """Most kills fall up to `most_steps` into training, and a fifth late in start-up. Then the run may finish."""
    chance, landed, start_up = random.Random(0), 0, 0.0
    while True:
        began, steps_taken = time.monotonic(), _forks.RawValue("i", -1)
        (process := _forks.Process(target=_train, args=(str(config), overrides, steps_taken))).start()
        if landed < kills:
            if landed > 1 and chance.random() < 0.2:
                time.sleep(chance.uniform(0.7, 1) * start_up)
            else:
                _wait_for_steps(process, steps_taken, 0)
                start_up = time.monotonic() - began
                _wait_for_steps(process, steps_taken, chance.randrange(most_steps))
                time.sleep(chance.uniform(0, 0.1))
            if process.is_alive():
                children = psutil.Process(process.pid).children(recursive=True)
                process.kill()
                wait_until(partial(_are_gone, children), 20)
        process.join()
        if process.exitcode != -signal.SIGKILL:
            assert process.exitcode == 0
            return landed
        landed += 1


def _wait_for_steps(process, steps_taken, count):
    wait_until(lambda: steps_taken.value >= count or not process.is_alive())


def _are_gone(processes):
    with suppress(psutil.NoSuchProcess):
        return all(not each.is_running() or each.status() == "zombie" for each in processes)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def kill_after_a_checkpoint(config, overrides, run):
    process = _forks.Process(target=_train, args=(str(config), overrides, _forks.RawValue("i"), dict(os.environ)))
    process.start()
    wait_until(lambda: any(run.glob("checkpoints/step-*")) or not process.is_alive(), 600)
    process.kill()
    process.join()
    assert process.exitcode == -signal.SIGKILL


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
