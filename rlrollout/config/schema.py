"""Every config key, with its type, limits and default."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rlrollout.config.control import CONTROL_KEYS, ControlConfig
from rlrollout.config.environments import AnyEnvConfig, DatasetConfig, GymnasiumConfig, ProxyConfig
from rlrollout.config.scaling import Budget, RayConfig
from rlrollout.config.section import Count, Decay, Name, NonNegative, Positive, PositiveCount, Section, Share

LossName = Literal["default", "ppo", "grpo", "dr_grpo", "dapo", "gspo", "cispo", "m2po"]
AdvantageScale = Literal["none", "group", "batch"]


class RunConfig(Section):
    dir: Name | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    steps: PositiveCount = 100


class LoraConfig(Section):
    rank: PositiveCount = 16
    alpha: Positive | None = None
    targets: Annotated[list[Name], Field(min_length=1)] | None = None


class ModelConfig(Section):
    name: Name
    lora: LoraConfig | None = None
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    chat_template: bool = True
    template_args: dict[str, Any] = {}


class CurriculumConfig(Section):
    strategy: Literal["auto", "tiered", "uniform"] = "auto"
    order: Annotated[list[Name], Field(min_length=1)] | None = None
    group_rule: Literal["share", "any"] = "share"
    advance_rate: Share = 0.6
    min_groups: PositiveCount = 8
    fast_track_rate: Share = 0.9
    mastery_rate: Share = 0.7
    review_share: Annotated[float, Field(ge=0, lt=1)] = 0.1


class WarmStartConfig(Section):
    path: Name | None = None
    demonstrations: Count | dict[Name, Count] = 0
    epochs: PositiveCount = 3
    batch_size: PositiveCount = 16
    lr: Positive | None = None
    rehearse: Count = 0

    @property
    def enabled(self) -> bool:
        return bool(self.path or self.demonstrations)


class RolloutConfig(Budget):
    group_size: Annotated[int, Field(ge=2, le=4096)] = 8
    groups_per_step: Annotated[int, Field(ge=1, le=65536)] = 4
    max_new_tokens: PositiveCount = 256
    max_turns: PositiveCount = 8
    max_tokens: PositiveCount | None = None
    max_seconds: Positive | None = None
    temperature: Positive = 1.0
    max_staleness: Count = 1
    sync_interval: PositiveCount = 1
    max_refills: Count | None = None
    max_fruitless_groups: PositiveCount = 64
    max_failed_groups: PositiveCount = 16
    overlong_tokens: Count = 0

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.sync_interval > self.max_staleness + 1:
            raise ValueError(
                f"rollout.sync_interval={self.sync_interval} publishes weights too rarely for "
                f"rollout.max_staleness={self.max_staleness}. Lower sync_interval to {self.max_staleness + 1}, "
                f"or raise max_staleness to {self.sync_interval - 1}"
            )
        if self.overlong_tokens > self.max_new_tokens:
            raise ValueError("rollout.overlong_tokens cannot be more than rollout.max_new_tokens")
        return self


class SamplerConfig(Section):
    max_batch: PositiveCount = 256
    cache_tokens: PositiveCount | None = None
    cuda_graphs: bool = True


class LearnerConfig(Section):
    lr: Positive | None = None
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Count = 0
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    weight_decay: NonNegative = 0.0
    max_grad_norm: Positive = 1.0
    epochs: PositiveCount = 1
    micro_batch_tokens: PositiveCount | None = None
    recompute: bool | None = None
    loss: LossName = "default"
    advantage_scale: AdvantageScale | None = None
    credit: Literal["episode", "turn"] = "episode"
    clip_low: Annotated[float, Field(gt=0, le=1)] | None = None
    clip_high: Positive | None = None
    max_ratio: Annotated[float, Field(ge=1)] = 5.0
    max_probability_shift: Positive = 0.3
    m2_budget: Positive = 0.04
    kl_coef: NonNegative = 0.0
    mask_truncated: bool = False


class DistillConfig(Section):
    teacher: Name | None = None
    top_k: Annotated[int, Field(ge=0, le=1024)] = 0
    weight: NonNegative = 1.0
    reward_weight: NonNegative = 1.0


class CheckpointConfig(Section):
    every: Count = 10
    keep: PositiveCount = 3


class EvalConfig(Section):
    every: Count = 20
    tasks: Count = 64
    samples: PositiveCount = 1
    temperature: NonNegative | None = None

    def temperature_or(self, sampling: float) -> float:
        """Greedy by default, unless there are several samples."""
        return (sampling if self.samples > 1 else 0.0) if self.temperature is None else self.temperature

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("eval.samples above 1 needs eval.temperature above 0: greedy replies are all the same")
        return self


class Config(Section):
    run: RunConfig = RunConfig()
    model: ModelConfig
    env: AnyEnvConfig
    curriculum: CurriculumConfig = CurriculumConfig()
    warm_start: WarmStartConfig = WarmStartConfig()
    rollout: RolloutConfig = RolloutConfig()
    sampler: SamplerConfig = SamplerConfig()
    learner: LearnerConfig = LearnerConfig()
    distill: DistillConfig = DistillConfig()
    control: ControlConfig = ControlConfig()
    ray: RayConfig = RayConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()

    @property
    def distils(self) -> bool:
        return self.env.method != "rl" if isinstance(self.env, ProxyConfig) else self.distill.teacher is not None

    @property
    def reward_weight(self) -> float:
        if isinstance(self.env, ProxyConfig) and self.env.method == "opd":
            return 0.0
        return self.distill.reward_weight if self.distils else 1.0

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        env = self.env
        if not self.distils and self.distill != DistillConfig():
            needed = "env.method=opd or combine" if isinstance(env, ProxyConfig) else "distill.teacher"
            raise ValueError(f"the keys under distill need {needed}")
        if self.distils and not (self.distill.weight or self.reward_weight):
            raise ValueError("with distill.weight=0 and no weight on the reward, there is nothing to learn from")
        if isinstance(env, DatasetConfig) and not env.reward and (not self.distils or self.eval.tasks):
            raise ValueError("env.reward may be empty only with distill.teacher and eval.tasks=0")
        if self.warm_start.rehearse and not self.warm_start.enabled:
            raise ValueError("warm_start.rehearse needs warm_start.path or warm_start.demonstrations")
        if isinstance(env, ProxyConfig) and env.max_queued_turns < self.rollout.groups_per_step:
            raise ValueError("env.max_queued_turns cannot be less than rollout.groups_per_step")
        return self

    @model_validator(mode="after")
    def _check_that_keys_apply(self) -> Self:
        rollout, ray = self.rollout, self.ray
        if isinstance(self.env, GymnasiumConfig):
            for name, used in CONTROL_KEYS.items():
                for key in getattr(self, name).model_dump(exclude_defaults=True).keys() - set(used.split()):
                    raise ValueError(f"{name}.{key} has no effect with env.kind gymnasium")
            if self.learner.loss not in ("ppo", "cispo"):
                raise ValueError("with env.kind gymnasium, learner.loss is ppo or cispo")
        elif self.control != ControlConfig():
            raise ValueError("the keys under control are for env.kind gymnasium")
        elif rollout.round_timeout and not rollout.steps:
            raise ValueError("rollout.round_timeout needs a budget: rollout.env_steps or rollout.agent_steps")
        if isinstance(self.env, ProxyConfig) and (ray.enabled or rollout.steps or rollout.random_actions):
            raise ValueError("a proxy's clients drive its sampling, so it takes no Ray, step budget or random actions")
        if ray.shard and (self.learner.kl_coef or self.distils):
            raise ValueError("ray.shard cannot split the second model that learner.kl_coef or distill.teacher needs")
        return self

    def replace(self, section: str, **values: Any) -> Self:
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})
