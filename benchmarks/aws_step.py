"""CPU time of one graded AWS step, in all the processes that it uses, beside one `aws` subprocess."""

import asyncio
import resource
import shlex
import subprocess
import time
from contextlib import AsyncExitStack

import psutil

from benchmarks.harness import RLROLLOUT, report
from rlrollout.config.loading import load_config
from rlrollout.envs.aws.containment import bare_environment
from rlrollout.orchestrator.startup import check_environment
from rlrollout.types import Action

SUBPROCESSES = 12


def cpu_seconds():
    children = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))
    return children + time.process_time()


async def play(environment, tasks):
    """Every template's solution. The wipes and set-ups are counted too."""
    began, commands = cpu_seconds(), []
    for task in tasks:
        episode = environment.start(environment.pool.slots[0])
        await episode.reset(task)
        for action in await episode.slot.solution():
            await episode.step(Action(action.text))
            commands.append(action.text)
        assert episode.success
    return (cpu_seconds() - began) / len(commands), commands


def as_subprocesses(commands, port):
    began = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    for command in commands:
        words = [RLROLLOUT.with_name("aws"), f"--endpoint-url=http://127.0.0.1:{port}", *shlex.split(command)[1:]]
        subprocess.run(words, env=bare_environment(), capture_output=True)
    return (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - began) / len(commands)


async def compare():
    async with AsyncExitStack() as stack:
        config = load_config({"env": {"kind": "aws", "tasks_per_template": 2}}, [], needs_model=False)
        environment, tasks = await check_environment(config, stack)
        await environment.open(tasks)
        half = len(tasks.train) // 2
        cold, _ = await play(environment, tasks.train[:half])
        warm, commands = await play(environment, tasks.train[half:])
        port = environment.pool.slots[0].emulator.port
        return cold, warm, as_subprocesses(commands[:: len(commands) // SUBPROCESSES], port)


def run(scratch):
    cold, warm, theirs = asyncio.run(compare())
    report("aws subprocess", f"{theirs * 1000:.0f} ms of CPU")
    report("graded step", f"{warm * 1000:.1f} ms of CPU; {cold * 1000:.1f} ms the first time that each is used")
    yield report("ratio", f"1/{theirs / warm:.0f}", "a tenth", warm <= theirs / 10)
