"""`rlrollout serve-env`: a config's environment, without its model."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack

from rlrollout.addresses import http_url, secret_for
from rlrollout.config.loading import ConfigSource, load_config
from rlrollout.envs.openenv.server import TOKEN_VARIABLE, EnvServer
from rlrollout.envs.rewards.builtin import TOKEN_MATCH
from rlrollout.errors import InputError
from rlrollout.orchestrator.startup import check_environment


async def serve_environment(
    source: ConfigSource, overrides: Sequence[str], host: str, port: int, announce: Callable[[str, int], None]
) -> None:
    """Serves until it is cancelled. `announce` gets the URL and the number of sessions, once clients can connect."""
    token = secret_for(host, TOKEN_VARIABLE)
    config = load_config(source, overrides, needs_model=False).replace("ray", workers=0)
    if config.env.kind == "proxy":
        raise InputError("env.kind: a proxy has no environment to serve. Start it with rlrollout train.")
    if config.env.kind == "gymnasium":
        raise InputError("env.kind: serve-env serves environments that speak text, and gymnasium's do not.")
    if any(reward.name == TOKEN_MATCH for reward in config.env.reward):
        raise InputError(f"env.reward: {TOKEN_MATCH} needs token ids, and a server's clients send only text.")
    async with AsyncExitStack() as stack:
        environment, tasks = await check_environment(config, stack)
        await environment.open(tasks)
        server = await EnvServer(environment, tasks, token).listen(host, port)
        try:
            bound = next(iter(server.sockets)).getsockname()[1]
            announce(http_url(host, bound), len(environment.pool.slots))
            await asyncio.Event().wait()
        finally:
            for connection in server.connections:
                connection.transport.abort()
            server.close()
            await server.wait_closed()
