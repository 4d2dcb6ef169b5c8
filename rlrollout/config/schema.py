"""Every config key, with its type, limits and default."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from rlrollout.config.backend import BackendConfig
from rlrollout.config.control import CONTROL_KEYS, ControlConfig
from rlrollout.config.environments import AnyEnvConfig, DatasetConfig, GymnasiumConfig, ProxyConfig
from rlrollout.config.scaling import Budget, RayConfig
from rlrollout.config.section import Count, Decay, Name, NonNegative, Positive, PositiveCount, Section, Share

LossName = Literal["default", "ppo", "grpo", "dr_grpo", "dapo", "gspo", "cispo", "m2po"]
AdvantageScale = Literal["none", "group", "batch"]


class RunConfig(Section):
    dir: Name | None = None
    """The run folder, by default `runs/NAME-TIME`. An existing run is never overwritten."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """For task order, sampling and initial weights."""
    steps: PositiveCount = 100
    """A step trains on one batch."""


class LoraConfig(Section):
    rank: PositiveCount = 16
    """Of each adapter."""
    alpha: Positive | None = None
    """By default twice the rank."""
    targets: Annotated[list[Name], Field(min_length=1)] | None = None
    """Names of layers. By default every linear layer but the output."""


class ModelConfig(Section):
    name: Name
    """A hub name, a folder, a run or a checkpoint."""
    lora: LoraConfig | None = None
    """Trains adapters in place of all weights, as in `{rank: 16}`."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """`cpu`, `cuda` or `cuda:N`."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is the fastest [precision](training.md#precision) for the hardware. Master weights are always float32."""
    chat_template: bool = True
    """False, or a model without one, joins the messages with blank lines."""
    template_args: dict[str, Any] = {}
    """Passed to the chat template, such as `{enable_thinking: false}`."""

    @property
    def may_round(self) -> bool:
        return self.dtype == "auto"


class CurriculumConfig(Section):
    strategy: Literal["auto", "tiered", "uniform"] = "auto"
    """See [the curriculum](curriculum.md)."""
    order: Annotated[list[Name], Field(min_length=1)] | None = None
    """The tiers, easiest first."""
    group_rule: Literal["share", "any"] = "share"
    """`any` counts a group as achieved if any member is."""
    advance_rate: Share = 0.6
    """The success rate that promotes to the next tier."""
    min_groups: PositiveCount = 8
    """Groups that a tier takes before a promotion."""
    fast_track_rate: Share = 0.9
    """The success rate that promotes sooner."""
    mastery_rate: Share = 0.7
    """The success rate at which a skill rests."""
    review_share: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Of draws, for earlier tiers."""


class WarmStartConfig(Section):
    path: Name | None = None
    """Chat transcripts. See [the warm start](training.md#the-warm-start)."""
    demonstrations: Count | dict[Name, Count] = 0
    """How many reference solutions to play, or a number for each tier."""
    epochs: PositiveCount = 3
    """Passes over the examples."""
    batch_size: PositiveCount = 16
    """Examples in an update."""
    lr: Positive | None = None
    """By default 5 x `learner.lr`, and at most 1e-3. It warms up, and falls to 0."""
    rehearse: Count = 0
    """Examples that each RL step also imitates."""

    @property
    def enabled(self) -> bool:
        return bool(self.path or self.demonstrations)


class RolloutConfig(Budget):
    group_size: Annotated[int, Field(ge=2, le=4096)] = 8
    """Episodes of one task that are compared."""
    groups_per_step: Annotated[int, Field(ge=1, le=65536)] = 4
    """Groups in a batch."""
    max_new_tokens: PositiveCount = 256
    """For each reply."""
    max_turns: PositiveCount = 8
    """For each episode. A `dataset` episode has one."""
    max_tokens: PositiveCount | None = None
    """For each episode, prompts included. By default the model's context."""
    max_seconds: Positive | None = None
    """For each episode."""
    temperature: Positive = 1.0
    """There is no top-p or top-k, since they bias the gradient."""
    max_staleness: Count = 1
    """How many versions old a trained token may be. 0 is lock-step."""
    sync_interval: PositiveCount = 1
    """Steps between weight swaps; at most `max_staleness` + 1."""
    max_refills: Count | None = None
    """Groups with equal rewards that a step replaces. By default 2 x `groups_per_step`."""
    max_fruitless_groups: PositiveCount = 64
    """This many such groups in a row [end the run](training.md#how-a-run-ends)."""
    max_failed_groups: PositiveCount = 16
    """So do this many in a row with fewer than two scores."""
    overlong_tokens: Count = 0
    """DAPO's penalty: over a reply's last N allowed tokens, its training reward falls by up to 1."""

    @property
    def refills(self) -> int:
        return 2 * self.groups_per_step if self.max_refills is None else self.max_refills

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
    """Replies decoded at once."""
    cache_tokens: PositiveCount | None = None
    """The KV cache's limit, by default a quarter of free memory. It grows as needed."""
    cuda_graphs: bool = True
    """On a GPU, decode steps are recorded and replayed."""


class LearnerConfig(Section):
    lr: Positive | None = None
    """By default 2e-5 at 135M parameters, falling to 1e-6 at 7B; ten times that with LoRA; at most 1e-3."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The last two fall to 0 at `run.steps`."""
    warmup_steps: Count = 0
    """Over which the rate rises."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """For AdamW."""
    weight_decay: NonNegative = 0.0
    """For AdamW."""
    max_grad_norm: Positive = 1.0
    """A larger gradient is scaled down."""
    epochs: PositiveCount = 1
    """Optimiser updates on each batch."""
    micro_batch_tokens: PositiveCount | None = None
    """Packed tokens in one pass: by default what fits, up to 768, or 16384 on CUDA. It changes memory, never the
    gradient. A pass may exceed a long episode by half of this."""
    recompute: bool | None = None
    """Activation checkpointing. By default, when a pass would not fit."""
    loss: LossName = "default"
    """See [losses](training.md#losses)."""
    advantage_scale: AdvantageScale | None = None
    """Whose standard deviation divides the advantages. The default depends on the loss."""
    credit: Literal["episode", "turn"] = "episode"
    """`turn` gives each turn its own advantage, from the rewards that are still to come."""
    clip_low: Annotated[float, Field(gt=0, le=1)] | None = None
    """The default depends on the loss."""
    clip_high: Positive | None = None
    """The default depends on the loss."""
    max_ratio: Annotated[float, Field(ge=1)] = 5.0
    """The cap on importance weights."""
    max_probability_shift: Positive = 0.3
    """The default loss's mask."""
    m2_budget: Positive = 0.04
    """M2PO's bound."""
    kl_coef: NonNegative = 0.0
    """The weight of a KL penalty to the starting model."""
    mask_truncated: bool = False
    """Truncated episodes count in the baseline, and their reward gives no gradient."""


class DistillConfig(Section):
    teacher: Name | None = None
    """A hub name, a folder or a run. See [distillation](training.md#distillation)."""
    top_k: Annotated[int, Field(ge=0, le=1024)] = 0
    """How many of the teacher's likeliest tokens are compared. 0 compares the sampled token."""
    weight: NonNegative = 1.0
    """Of the teacher."""
    reward_weight: NonNegative = 1.0
    """Of the reward beside it."""


class CheckpointConfig(Section):
    every: Count = 10
    """Steps. A new best eval is saved too. 0 saves only at the end."""
    keep: PositiveCount = 3
    """How many of the last are kept, beside the best."""


class TrackingConfig(Section):
    tensorboard: bool = False
    """Writes to `tensorboard/` in the run folder."""
    wandb: Name | None = None
    """A Weights & Biases project."""


class EvalConfig(Section):
    every: Count = 20
    """Steps. The first and last steps are always evaluated."""
    tasks: Count = 64
    """The most held-out tasks played. 0 turns evaluation off, and holds nothing out."""
    samples: PositiveCount = 1
    """Episodes for each task."""
    temperature: NonNegative | None = None
    """By default 0, or with several samples `rollout.temperature`."""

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
    backend: BackendConfig = BackendConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    tracking: TrackingConfig = TrackingConfig()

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

    @model_validator(mode="after")
    def _check_the_backend(self) -> Self:
        if self.backend.kind != "local" and self.ray.enabled:
            raise ValueError(f"backend.kind {self.backend.kind} does not go with Ray")
        if self.backend.kind == "tinker":
            lora = self.model.lora or LoraConfig()
            beyond_it = {
                "distill.top_k": self.distill.top_k,
                "a rollout.temperature other than 1": self.rollout.temperature != 1,
                "model.lora.alpha or model.lora.targets": lora.alpha or lora.targets,
            }
            for what in filter(beyond_it.get, beyond_it):
                raise ValueError(f"Tinker cannot train with {what}")
        return self

    def replace(self, section: str, **values: Any) -> Self:
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})
