"""The second line of defence, behind the allow-list: a bare environment, and a process that cannot reach out."""

import os
import site
import sys
from collections.abc import Callable
from typing import Any

ACCOUNT, REGION, ENDPOINT = "000000000000", "us-east-1", "localhost:4566"  # what every emulator calls itself

_NEVER = frozenset(
    {
        "os.exec",
        "os.fork",
        "os.mkdir",
        "os.posix_spawn",
        "os.remove",
        "os.rename",
        "os.spawn",
        "os.system",
        "socket.bind",
        "socket.gethostbyaddr",
        "socket.gethostbyname",
        "socket.sendto",
        "subprocess.Popen",
    }
)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT


def bare_environment() -> dict[str, str]:
    """Only what Python needs to start. No credential, profile or proxy of the host's comes along."""
    kept = {name: os.environ[name] for name in ("PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH") if name in os.environ}
    return kept | {
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONUTF8": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        "HOME": os.devnull,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "DOCKER_HOST": f"unix://{os.devnull}/none",
        "LOG_LEVEL": "CRITICAL",
    }


def confine(own_address: Callable[[], tuple[str, int] | None]) -> None:
    """From here on the process starts no program, writes no file, reads only Python's own, and connects only there."""
    libraries = tuple(os.path.join(folder, "") for folder in sys.path if folder)  # noqa: PTH118

    def guard(event: str, details: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = details
            allowed = isinstance(path, int) or (
                not flags & _WRITING and os.path.normpath(os.fsdecode(path)).startswith(libraries)
            )
        elif event == "socket.connect":
            allowed = details[1] == own_address()
        elif event == "socket.getaddrinfo":
            allowed = details[:2] == own_address()
        else:
            allowed = event not in _NEVER
        if not allowed:
            raise PermissionError(f"{event} is not allowed here")

    sys.addaudithook(guard)
