"""`rlrollout serve-env`."""

import asyncio
import signal

import typer
import uvloop

from rlrollout.orchestrator.serving import serve_environment


def run_server(config: str, overrides: list[str], host: str, port: int) -> None:
    def announce(url: str, sessions: int) -> None:
        print(f"Serving {sessions} sessions at {url}", flush=True)

    async def serve() -> int:
        serving, received = asyncio.create_task(serve_environment(config, overrides, host, port, announce)), []

        def stop(number: int) -> None:
            received.append(number)
            if len(received) == 1:
                serving.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop, number)
        await asyncio.wait([serving])
        if not serving.cancelled():
            serving.result()
        return 128 + received[0]

    raise typer.Exit(uvloop.run(serve()))
