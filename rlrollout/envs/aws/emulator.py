"""One MiniStack, on a free loopback port. This runs inside the slot's own process."""

import asyncio
import gc
import socket
import threading
from importlib import import_module
from typing import Any

from rlrollout.envs.aws.containment import confine

_SERVICE_MODULES = "cloudwatch cloudwatch_logs dynamodb ecr eventbridge iam kinesis s3 secretsmanager sns sqs ssm sts"


def preload() -> None:
    for module in (
        "hypercorn.asyncio",
        "ministack.app",
        *(f"ministack.services.{s}" for s in _SERVICE_MODULES.split()),
    ):
        import_module(module)
    gc.freeze()  # or the collector would copy every page into every emulator


def start() -> int:
    """Returns the port."""
    from hypercorn.asyncio import serve
    from hypercorn.config import Config
    from ministack.app import app

    async def requests_only(scope: Any, receive: Any, send: Any) -> None:
        # MiniStack's start-up runs scripts from /etc, removes Docker containers and opens further ports.
        if scope["type"] == "http":
            await app(scope, receive, send)
        elif scope["type"] == "lifespan":
            await send({"type": f"{(await receive())['type']}.complete"})

    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    port: int = listener.getsockname()[1]
    config = Config.from_mapping(
        bind=[f"fd://{listener.detach()}"], keep_alive_timeout=10**9, keep_alive_max_requests=10**9, errorlog=None
    )
    loop = asyncio.new_event_loop()  # not uvloop, whose connections the guard would not see
    confine(lambda: None)
    serving = serve(requests_only, config, shutdown_trigger=asyncio.Event().wait)
    threading.Thread(target=loop.run_until_complete, args=(serving,), daemon=True).start()
    return port
