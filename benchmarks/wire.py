"""Steps a second over a WebSocket: our client and server beside OpenEnv's own pair, on a step that does nothing."""

import asyncio
import subprocess
import sys
import time
from contextlib import AsyncExitStack, contextmanager
from statistics import median

from benchmarks.harness import RLROLLOUT, ROOT, report

SECONDS, ROUNDS = 1.0, 5
ENVIRONMENT = """
class Env:
    def reset(self):
        return "ready"

    {prefix}def step(self, reply):
        return reply, 0.0, False
"""


@contextmanager
def serving(command, scratch):
    with subprocess.Popen(list(map(str, command)), cwd=scratch, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


async def count_steps(step):
    steps, end = 0, time.perf_counter() + SECONDS
    while time.perf_counter() < end:
        await step()
        steps += 1
    return steps / SECONDS


async def ours(url, connections):
    from rlrollout import EnvPool

    async with EnvPool(url, connections, seeds=1) as pool:
        group = await pool.reset_group(pool.next_task())
        members = await pool.run_group(group, lambda member: count_steps(lambda: member.step("hello")))
    return sum(member.value for member in members)


async def theirs(url, connections):
    from openenv.core.generic_client import GenericEnvClient

    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(GenericEnvClient(url)) for _ in range(connections)]
        await asyncio.gather(*(client.reset() for client in clients))
        return sum(await asyncio.gather(*(count_steps(lambda c=c: c.step({"text": "hello"})) for c in clients)))


def run(scratch):
    (scratch / "config.yaml").write_text("env: {target: 'env.py:Env'}\nrollout: {max_turns: 100000000}")
    for kind, prefix, target in (("sync", "", 2), ("async", "async ", 1)):
        (scratch / "env.py").write_text(ENVIRONMENT.format(prefix=prefix))
        with (
            serving([RLROLLOUT, "serve-env", "config.yaml", "--port", 0], scratch) as our_url,
            serving([sys.executable, ROOT / "benchmarks" / "openenv_peer.py", kind], scratch) as their_url,
        ):
            for connections in (1, 8):
                rounds = [
                    (asyncio.run(ours(our_url, connections)), asyncio.run(theirs(their_url, connections)))
                    for _ in range(ROUNDS)
                ]
                own, peer = (median(side) for side in zip(*rounds, strict=True))
                figures = f"{own:,.0f} steps/s, OpenEnv {peer:,.0f}: {own / peer:.2f}x"
                yield report(f"{kind} step, {connections} connections", figures, f"{target}x", own >= target * peer)
