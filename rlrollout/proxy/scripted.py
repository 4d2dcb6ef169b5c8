"""Runs `env.client`, a function that plays the proxy's users. This runs inside a worker process."""

from rlrollout.envs.user_code import describe_in, import_target, required, settled
from rlrollout.errors import InputError, RunError

_KEY = "env.client"


def check(target: str) -> None:
    if len(required(import_target(_KEY, target))) != 1:
        raise InputError(f"{_KEY}: the function must take one argument, the endpoint's base URL.")


def play(target: str, url: str) -> None:
    try:
        settled(import_target(_KEY, target)(url))
    except (Exception, SystemExit) as error:
        raise RunError(f"{_KEY} raised {describe_in(error, target.rpartition(':')[0])}") from None
