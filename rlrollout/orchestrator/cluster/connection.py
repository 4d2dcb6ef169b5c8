"""Starts a local Ray or joins a cluster, and works out what to ask of it."""

import asyncio
import logging
import math
import os
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

from rlrollout.addresses import is_loopback
from rlrollout.config.schema import Config
from rlrollout.errors import InputError, RunError, describe
from rlrollout.orchestrator.cluster.shipping import Parcel, inputs_of
from rlrollout.orchestrator.progress import Progress
from rlrollout.types import Json

_LEAST_START_SECONDS = 60.0  # of a local Ray, which is slow on a busy machine but cannot be unreachable


@dataclass
class Cluster:
    config: Config
    worker_inputs: Parcel
    resources: Json  # all that it had at the start
    token: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def learner_needs(self) -> Json:
        settings = self.config.ray
        return {"CPU": settings.learner_cpus, "GPU": float(self._uses_gpus), **settings.learner_resources}

    @property
    def worker_needs(self) -> Json:
        """By default, workers share evenly the GPUs that the learners leave."""
        settings, gpus = self.config.ray, self.config.ray.worker_gpus
        if gpus is None:
            free = self.resources.get("GPU", 0) - settings.learners if self._uses_gpus else 0
            gpus = math.floor(1000 / math.ceil(settings.worker_count / free)) / 1000 if free >= 1 else 0.0
        return {"CPU": settings.worker_cpus, "GPU": gpus, **settings.worker_resources}

    @property
    def _uses_gpus(self) -> bool:
        device = "cpu" if self.config.env.kind == "gymnasium" else self.config.model.device
        return device.startswith("cuda") or (device == "auto" and "GPU" in self.resources)

    def no_room(self, role: str, count: int, needs: Json) -> RunError:
        def listed(amounts: Json) -> str:
            shown = {name: amount for name, amount in amounts.items() if amount and name in needs}
            return ", ".join(f"{amount:g} {name}" for name, amount in shown.items()) or "none of that"

        return RunError(
            f"Ray found no room for ray.{role}s={count} within ray.timeout={self.config.ray.timeout:g} s. "
            f"Each needs {listed(needs)} on one node, and the cluster has {listed(self.resources)} in all."
        )


@contextmanager
def without_calling_out() -> Iterator[None]:
    """A head node's API server asks the clouds' metadata addresses where it is, even with usage statistics off."""
    with patch("ray._private.node.Node.start_api_server"):
        yield


def set_ray_defaults(on_loopback: bool) -> None:
    """Before Ray is imported."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # it would take SIGTERM before we can save
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    if on_loopback:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")


async def connect(config: Config, progress: Progress, stack: AsyncExitStack) -> Cluster:
    settings, address = config.ray, config.ray.address or "local"
    host, _, port = address.rpartition(":")
    copies = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rlrollout-inputs-")))
    inputs = await asyncio.to_thread(inputs_of, config, copies) if settings.worker_count else Parcel()
    progress.begin("starting Ray" if address == "local" else f"joining Ray at {address}")
    set_ray_defaults(address == "local" or (bool(host) and is_loopback(host.strip("[]"))))
    if host:
        await asyncio.to_thread(_wait_for_port, host.strip("[]"), int(port), settings.timeout)
    joined, left, leave = Future[Json](), Future[None](), threading.Event()
    threading.Thread(target=_hold, args=(config, joined, leave, left), name="ray", daemon=True).start()

    async def disconnect() -> None:
        leave.set()
        await asyncio.wait([asyncio.wrap_future(left)], timeout=settings.timeout if joined.done() else 0)

    stack.push_async_callback(disconnect)
    limit = max(settings.timeout, _LEAST_START_SECONDS) if address == "local" else settings.timeout
    if not (await asyncio.wait([answer := asyncio.wrap_future(joined)], timeout=limit))[0]:
        raise RunError(f"ray.address: Ray at '{address}' did not answer within {limit:g} s (ray.timeout).")
    progress.begin("waiting for Ray's workers")
    return Cluster(config, inputs, answer.result())


def _wait_for_port(host: str, port: int, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while True:
        try:
            socket.create_connection((host, port), max(0.1, deadline - time.monotonic())).close()
        except OverflowError:
            raise InputError(f"ray.address: {port} is no port.") from None
        except OSError as error:
            if time.monotonic() >= deadline:
                raise RunError(
                    f"ray.address: nothing answered at {host}:{port} in ray.timeout={timeout:g} s. {describe(error)}"
                ) from None
            time.sleep(0.2)
        else:
            return


def _hold(config: Config, joined: Future[Json], leave: threading.Event, left: Future[None]) -> None:
    """Ray's processes end with the thread that started them, so this one stays. A caller's own Ray is left open."""
    import ray

    settings, ours = config.ray, not ray.is_initialized()
    options: dict[str, Any] = {"address": settings.address or "local", "logging_level": logging.ERROR}
    if options["address"] == "local":  # its CPUs are only for counting, and slow environments need no core each
        asked = settings.worker_count * settings.worker_cpus + settings.learners * settings.learner_cpus
        options |= {"num_cpus": math.ceil(asked), "include_dashboard": False}
    try:
        if ours:
            # Ray would print pages of a dead node's log to standard output. We report each loss ourselves.
            with without_calling_out(), patch("ray._private.worker.listen_error_messages"):
                ray.init(**options, log_to_driver=False)
        joined.set_result(ray.cluster_resources())
        leave.wait()
    except Exception as error:
        joined.set_exception(RunError(f"ray.address: cannot use Ray at '{options['address']}'. {describe(error)}"))
    finally:
        if ours:
            ray.shutdown()
        left.set_result(None)
