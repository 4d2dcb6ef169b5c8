"""Which network addresses are this machine's own, and who may use a server on one."""

import hmac
import ipaddress
import os
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from rlrollout.errors import InputError

if TYPE_CHECKING:
    from openai import AsyncOpenAI

API_KEY_VARIABLE = "RLROLLOUT_API_KEY"


def http_url(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


def secret_for(host: str, variable: str) -> str | None:
    """The secret that a server's clients must give. Only on loopback may there be none."""
    secret = os.environ.get(variable) or None
    if secret is None and not is_loopback(host):
        raise InputError(f"Other machines can reach {host or 'that address'}, so set a secret in {variable} first.")
    return secret


def read_secret(key: str, variable: str | None) -> str | None:
    if variable and not os.environ.get(variable):
        raise InputError(f"{key}: the environment variable that it names is not set.")
    return os.environ[variable].strip() if variable else None


def without_secret(text: str, secret: str | None) -> str:
    return text.replace(secret, "***") if secret else text


def side_client(url: str, key: str | None) -> "AsyncOpenAI":
    """For an OpenAI-compatible URL. If that is one of our proxies, it does not train on these requests."""
    from openai import AsyncOpenAI

    return AsyncOpenAI(
        base_url=url.rstrip("/").removesuffix("/chat/completions"),
        api_key=key or "none",  # or the client would send OPENAI_API_KEY to whatever the URL is
        default_headers={"X-Turn-Type": "side"},
    )


def bears(authorization: str | None, secret: str) -> bool:
    scheme, _, given = (authorization or "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(os.fsencode(given.strip()), os.fsencode(secret.strip()))


def from_a_web_page(origin: str | None, host: str | None) -> bool:
    """Any page in a local browser can reach loopback, but it cannot hide where it came from."""
    return origin is not None and not (urlsplit(origin).netloc == host and is_loopback(urlsplit(origin).hostname))
