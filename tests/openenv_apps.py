"""Environments on OpenEnv's own server, each under its own path. It prints its port."""

import asyncio
import random
import socket
import sys
import time

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Say(Action):
    words: str


class Guess(Action):
    number: int


class Move(Action):
    x: int
    y: int


class Seen(Observation):
    screen: str = ""


class Base(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, level=None):
        self.steps = 0
        return Seen(screen=f"seed {seed}", metadata={} if level is None else {"level": min(level, 2)})

    def step(self, action):
        self.steps += 1
        words = getattr(action, "words", "")
        time.sleep(2 if words == "slow" else 0)
        if words == "boom":
            raise RuntimeError("env failed")
        shown = action.model_dump_json(exclude={"metadata"})
        return Seen(screen=shown, reward=0.5 if words == "right" else random.random() / 10, done=self.steps == 2)

    @property
    def state(self):
        return State()


class Shop(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        server = FastMCP("shop")

        @server.tool
        def add(a: int, b: int) -> int:
            """Adds two numbers."""
            return a + b

        super().__init__(server)

    def reset(self, seed=None, **_):
        return Observation()

    async def step_async(self, action, **keywords):
        observation = await super().step_async(action, **keywords)
        if isinstance(observation, CallToolObservation) and not observation.error:
            observation.reward = 1.0
        return observation

    def _step_impl(self, action, **_):
        return Observation()

    @property
    def state(self):
        return State()


app = FastAPI()
for path, action, sessions in (
    ("say", Say, 32),
    ("guess", Guess, 8),
    ("move", Move, 8),
    ("small", Say, 5),
    ("other", Say, 4),
):
    app.mount(f"/{path}", create_fastapi_app(Base, action, Seen, max_concurrent_envs=sessions))
app.mount("/shop", create_fastapi_app(Shop, CallToolAction, CallToolObservation, max_concurrent_envs=8))

listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
server = uvicorn.Server(
    uvicorn.Config(app, log_level="critical", ws_ping_interval=0.2, ws_ping_timeout=float(sys.argv[1]))
)
asyncio.run(server.serve([listener]))
