"""OpenEnv's own server, on a step that does nothing. It prints its URL."""

import socket
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Say(Action):
    text: str


class Seen(Observation):
    text: str


class Synchronous(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self):
        return Seen(text="ready")

    def step(self, action):
        return Seen(text=action.text, reward=0.0)


class Asynchronous(Synchronous):
    async def step_async(self, action):
        return Seen(text=action.text, reward=0.0)


app = create_fastapi_app({"sync": Synchronous, "async": Asynchronous}[sys.argv[1]], Say, Seen, max_concurrent_envs=64)
listener = socket.create_server(("127.0.0.1", 0))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
