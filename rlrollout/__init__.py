"""Asynchronous reinforcement learning for language-model agents."""

from importlib import import_module
from typing import Any

# Imported on first use, so that the command line and the worker processes start quickly.
_HOMES = {
    "Run": "orchestrator.run",
    "train": "orchestrator.run",
    "evaluate": "orchestrator.run",
    "check": "orchestrator.run",
    "write_report": "report.page",
    "export": "orchestrator.export",
    "load_config": "config.loading",
    "EnvPool": "rollout.env_pool",
    "standardize": "batches",
    "Episode": "types",
    "InputError": "errors",
    "RunError": "errors",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rlrollout' has no attribute '{name}'")
    return getattr(import_module(f"rlrollout.{_HOMES[name]}"), name)
