"""Everything around the step, and how each part grows when its input is ten times the size."""

import asyncio
import io
import json
import random
import shutil
import time
from importlib import import_module

import psutil

from benchmarks import wire
from benchmarks.harness import RLROLLOUT, measure, read_lines, report, save_tiny_model
from benchmarks.workloads import REWARD, Workload, unrelated

NOISE = 1.3


def growth(label, sizes, job, allowed=10):
    """`job` returns seconds and gigabytes."""
    (seconds, memory), (more_seconds, more_memory) = map(job, sizes)
    figures = (
        f"{sizes[0]:,}: {seconds:.2f} s, {memory:.2f} GB; {sizes[1]:,}: {more_seconds:.2f} s, {more_memory:.2f} GB"
    )
    met = more_seconds <= allowed * NOISE * seconds and more_memory <= 10 * memory
    return report(label, figures, "grows no faster than the job", met)


def context(scratch, tokens):
    Workload(0, unrelated(tokens, tokens), groups=1, size=4).write(scratch, 1)
    shutil.rmtree(scratch / "run", ignore_errors=True)
    peak = measure([RLROLLOUT, "train", "config.yaml"], scratch).peak_gb
    return read_lines(scratch / "run" / "metrics.jsonl")[0]["step_seconds"], peak


def commands(scratch):
    from rich.console import Console

    import rlrollout

    train = [RLROLLOUT, "train", "quickstart", "run.dir=run", "eval.tasks=1", "run.steps=1"]
    seconds = measure(train, scratch).seconds
    (step,), (summary,) = (read_lines(scratch / "run" / name) for name in ("metrics.jsonl", "summary.json"))
    report(
        "start-up and exit", f"{seconds - summary['seconds']:.1f} s; the first step took {step['step_seconds']:.1f} s"
    )
    report("resume", f"{measure([*train, '--resume'], scratch).seconds:.1f} s")
    report("export", f"{measure([RLROLLOUT, 'export', 'run', 'out'], scratch).seconds:.1f} s")
    settings = [f"run.dir={scratch / 'saves'}", "eval.tasks=0", "run.steps=3", "checkpoint.every=1"]
    with rlrollout.Run("quickstart", settings) as run:
        run.wait()
    report("checkpoint save", f"{run.progress.metrics[-1]['wait_seconds']:.1f} s")
    shutil.rmtree(run.path)
    console, began = Console(file=io.StringIO(), width=140, force_terminal=True), time.perf_counter()
    for _ in range(50):
        console.print(import_module("rlrollout.cli.dashboard").dashboard(run.progress, 140, 40))
    report("live view", f"{(time.perf_counter() - began) * 20:.0f} ms a frame, twice a second")


def run(scratch):
    tiny = save_tiny_model(scratch / "model")
    (scratch / "reward.py").write_text(REWARD)

    def measured(*arguments):
        result = measure([RLROLLOUT, *arguments], scratch)
        return result.seconds, result.peak_gb

    def evaluation(tasks):
        return measured("eval", "quickstart", f"eval.tasks={tasks}")

    def task_file(rows, strategy):
        with (scratch / "rows.jsonl").open("w") as file:
            for number in range(rows):
                print(json.dumps({"prompt": f"Add {number} and {random.random()}.", "tier": number % 5}), file=file)
        (scratch / "rows.yaml").write_text(
            f"model: {{name: {tiny}}}\nenv: {{path: rows.jsonl, reward: 'reward.py:score'}}\nrun: {{steps: 20}}\n"
            f"rollout: {{max_new_tokens: 4}}\ncurriculum: {{strategy: {strategy}}}"
        )
        return measured("train", "rows.yaml")

    def connections(count):
        from rlrollout import EnvPool

        async def play(member):
            for _ in range(100):
                await member.step("hello")

        async def play_all(url):
            began = time.perf_counter()
            async with EnvPool(url, count) as pool:
                members = await pool.run_group(await pool.reset_group(pool.next_task()), play)
                assert not any(member.error for member in members)
                seconds, children = time.perf_counter() - began, psutil.Process().children(recursive=True)
                return seconds, sum(child.memory_full_info().uss for child in children) / 1e9

        (scratch / "env.py").write_text(wire.ENVIRONMENT.format(prefix=""))
        (scratch / "pool.yaml").write_text(
            f"env: {{target: 'env.py:Env', pool_size: {count}}}\nrollout: {{max_turns: 999}}"
        )
        with wire.serving([RLROLLOUT, "serve-env", "pool.yaml", "--port", 0], scratch) as url:
            return asyncio.run(play_all(url))

    yield growth("eval, tasks", (20, 200), evaluation)
    yield growth("task file, rows", (100_000, 1_000_000), lambda rows: task_file(rows, "uniform"))
    yield growth("curriculum, tasks", (100_000, 1_000_000), lambda rows: task_file(rows, "tiered"))
    yield growth("connections, 100 steps each", (26, 256), connections)
    # Attention's products grow with the square: for this model the arithmetic is 18 times as much.
    yield growth("a step, context tokens", (800, 8000), lambda tokens: context(scratch, tokens), allowed=18)
    shutil.rmtree(scratch / "run")
    commands(scratch)  # last, since a child's peak memory starts from this process's own
