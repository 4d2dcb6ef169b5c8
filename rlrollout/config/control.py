"""The keys of `env.kind: gymnasium` outside `env`, and which of the other keys it reads."""

from typing import Annotated, Literal

from pydantic import Field

from rlrollout.config.section import Name, NonNegative, PositiveCount, Section, Share

UNTRAINED = "mlp"  # as `model.name`: a new small network

# Of each section, the keys that apply. A section that is not listed applies as a whole.
CONTROL_KEYS = {
    "model": "name",
    "env": "kind name target args max_steps pool_size success_threshold",
    "curriculum": "",
    "warm_start": "",
    "rollout": "env_steps agent_steps round_timeout deadline random_actions max_staleness sync_interval "
    "max_failed_groups",
    "sampler": "",
    "learner": "lr schedule warmup_steps betas weight_decay max_grad_norm epochs loss clip_low clip_high max_ratio",
    "distill": "",
    "ray": "address workers worker_cpus worker_gpus worker_resources files timeout",
}


class ControlConfig(Section):
    hidden: Annotated[list[Annotated[int, Field(ge=1, le=8192)]], Field(max_length=16)] = [64, 64]
    policies: Literal["shared", "separate"] | dict[Name, Name] = "shared"
    fragment_steps: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    gamma: Share = 0.99
    gae_lambda: Share = 0.95
    minibatch_steps: PositiveCount = 256
    value_coef: NonNegative = 0.5
    entropy_coef: NonNegative = 0.0
    standardize: list[Literal["advantages"]] = ["advantages"]
