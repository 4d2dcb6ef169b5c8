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
    "backend": "",
    "ray": "address workers worker_cpus worker_gpus worker_resources files timeout",
}


class ControlConfig(Section):
    hidden: Annotated[list[Annotated[int, Field(ge=1, le=8192)]], Field(max_length=16)] = [64, 64]
    """The tanh layers of the actor, and of its separate critic."""
    policies: Literal["shared", "separate"] | dict[Name, Name] = "shared"
    """`separate` gives each agent its own, and `{agent: policy}` any other grouping."""
    fragment_steps: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """Steps of each copy in one [round](sampling.md): by default an even share of the budget, or 128. More workers
    shorten it to no less than 16, since advantages look no further."""
    gamma: Share = 0.99
    """The discount."""
    gae_lambda: Share = 0.95
    """For advantages."""
    minibatch_steps: PositiveCount = 256
    """A policy's batch is cut into equal parts of about this size."""
    value_coef: NonNegative = 0.5
    """The weight of the critic's loss."""
    entropy_coef: NonNegative = 0.0
    """The weight of the entropy bonus."""
    standardize: list[Literal["advantages"]] = ["advantages"]
    """Over each policy's batch. `[]` turns it off."""
