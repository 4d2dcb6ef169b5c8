"""Runs a command as a user would, and reports a figure beside its target."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
RLROLLOUT = Path(sys.executable).with_name("rlrollout")
PEER_PYTHON = ROOT / ".venv-trl" / "bin" / "python"
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36)}  # it makes the peers faster


@dataclass
class Measured:
    seconds: float
    peak_gb: float


def measure(command, folder, *, environment=None, exit_code=0):
    log = folder / "output.log"
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | (environment or {})
    with log.open("w") as output:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != exit_code:
        sys.exit(f"{command} exited {process.returncode}:\n{log.read_text()[-3000:]}")
    return Measured(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9)


def measure_peer(folder, steps, *options):
    """Also returns the peer's log of steps."""
    (folder / "peer.jsonl").unlink(missing_ok=True)
    measured = measure(
        [PEER_PYTHON, ROOT / "benchmarks" / "trl_peer.py", steps, *options], folder, environment=KEEP_FREED_MEMORY
    )
    return measured, read_lines(folder / "peer.jsonl")


@contextmanager
def listening(command, port, folder, environment=None):
    """Starts a server on that port, and yields its base URL once it accepts connections."""
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"} | (environment or {})
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            if server.poll() is not None:
                sys.exit(f"{command} exited:\n{(folder / 'server.log').read_text()[-3000:]}")
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def save_tiny_model(folder):
    """Random weights, with the tests' small tokenizer."""
    script = f"import tiny; tiny.save_model({str(folder)!r}, max_position_embeddings=32768)"
    measure([sys.executable, "-c", script], folder.parent, environment={"PYTHONPATH": str(ROOT / "tests")})
    return folder


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def report(label, figures, target=None, met=True):
    print(f"{label:<30}{figures}" + (f"   [{'met' if met else 'MISSED'}: {target}]" if target else ""), flush=True)
    return met
