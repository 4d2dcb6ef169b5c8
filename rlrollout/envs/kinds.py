"""Builds the environment that a config names, importing only that kind."""

from importlib import import_module

from rlrollout.config.schema import Config
from rlrollout.envs.base import Environment
from rlrollout.errors import require_extra

_CLASSES = {
    "dataset": ("dataset", "DatasetEnvironment"),
    "python": ("python.environment", "PythonEnvironment"),
    "openenv": ("openenv.environment", "OpenEnvEnvironment"),
    "reasoning_gym": ("reasoning.environment", "ReasoningGymEnvironment"),
    "aws": ("aws.environment", "AwsEnvironment"),
    "proxy": ("proxy", "ProxyEnvironment"),
}
_EXTRAS = {"aws": ("awscli", "ministack"), "reasoning_gym": ("reasoning_gym",)}


def make_environment(config: Config) -> Environment:
    for needed in _EXTRAS.get(config.env.kind, ()):
        require_extra(needed, config.env.kind.replace("_", "-"))
    module, name = _CLASSES[config.env.kind]
    environment: Environment = getattr(import_module(f"rlrollout.envs.{module}"), name)(config)
    return environment
