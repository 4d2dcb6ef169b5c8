"""What a proxy run can check and set aside before its model loads."""

import resource
import socket
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

from rlrollout.addresses import API_KEY_VARIABLE, secret_for
from rlrollout.config.environments import ProxyConfig
from rlrollout.envs.workers.process import WorkerProcess
from rlrollout.errors import InputError
from rlrollout.proxy import scripted
from rlrollout.proxy.judges import FunctionJudge, Judge

_OPEN_FILES = 10240


@dataclass
class ProxyParts:
    key: str | None
    judge: Judge | None  # the local one comes with the model
    client: WorkerProcess | None
    port: socket.socket | None = None

    def reserve_port(self, config: ProxyConfig, stack: AsyncExitStack) -> None:
        """Binds it, so that a clash shows at once. Until something listens, clients are refused."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:  # each client takes one, and macOS allows 256
            resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(hard, _OPEN_FILES), hard))
        try:
            family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
            self.port = stack.enter_context(socket.socket(family))
            self.port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self.port.bind((config.host, config.port))
        except OSError as error:
            raise InputError(f"env.port: cannot listen on {config.host}:{config.port}: {error.strerror}.") from None


async def check_proxy(config: ProxyConfig, stack: AsyncExitStack) -> ProxyParts:
    parts = ProxyParts(secret_for(config.host, API_KEY_VARIABLE), None, None)
    if config.judge_function:
        parts.judge = judge = FunctionJudge(config)
        stack.push_async_callback(judge.close)
        await judge.check()
    elif config.judge_url:
        from rlrollout.proxy.voting import RemoteJudge

        parts.judge = RemoteJudge(config)
        stack.push_async_callback(parts.judge.close)
    if config.client:
        parts.client = await WorkerProcess.start(partial(scripted.check, config.client))
        stack.push_async_callback(parts.client.close)
    return parts
