"""Lets a request to stop cut a wait short."""

import asyncio
from collections.abc import Coroutine
from typing import Any


class Stopped(Exception):
    """The user asked the run to stop."""


async def unless_stopped[Result](work: Coroutine[Any, Any, Result], stop: asyncio.Event) -> Result:
    if stop.is_set():
        work.close()
        raise Stopped
    working, stopping = asyncio.create_task(work), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
    finally:
        stopping.cancel()
        if working.cancel():
            await asyncio.wait([working])
    if working.cancelled():
        raise Stopped
    return working.result()
