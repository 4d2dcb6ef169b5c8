"""Builds the environment that a config names, importing only that kind."""

from importlib import import_module

from rlrollout.config.schema import Config
from rlrollout.envs.base import Environment

_CLASSES = {
    "dataset": ("dataset", "DatasetEnvironment"),
    "python": ("python.environment", "PythonEnvironment"),
    "openenv": ("openenv.environment", "OpenEnvEnvironment"),
    "reasoning_gym": ("reasoning.environment", "ReasoningGymEnvironment"),
}


def make_environment(config: Config) -> Environment:
    module, name = _CLASSES[config.env.kind]
    environment: Environment = getattr(import_module(f"rlrollout.envs.{module}"), name)(config)
    return environment
