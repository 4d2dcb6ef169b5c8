run:
  dir: /project/run
  seed: 0
  steps: 2
model:
  name: /project/model
  lora: null
  device: auto
  dtype: float32
  chat_template: true
  template_args: {}
env:
  kind: dataset
  path: /project/tasks.jsonl
  eval_path: null
  holdout: 0.2
  system: null
  reward:
  - name: /project/reward.py:score
    weight: 1.0
    args: {}
  success_reward: null
  success_threshold: 0.99
  failure_reward: null
  reward_timeout: 60.0
  reward_workers: 4
  pool_size: null
curriculum:
  strategy: auto
  order: null
  group_rule: share
  advance_rate: 0.6
  min_groups: 8
  fast_track_rate: 0.9
  mastery_rate: 0.7
  review_share: 0.1
warm_start:
  path: null
  demonstrations: 0
  epochs: 3
  batch_size: 16
  lr: null
rollout:
  group_size: 4
  groups_per_step: 2
  max_new_tokens: 4
  max_turns: 8
  max_tokens: null
  max_seconds: null
  temperature: 1.0
  max_staleness: 1
  sync_interval: 1
  max_refills: null
  max_fruitless_groups: 64
  max_failed_groups: 16
  overlong_tokens: 0
sampler:
  max_batch: 256
  cache_tokens: null
  cuda_graphs: true
learner:
  lr: 0.001
  schedule: constant
  warmup_steps: 0
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
  epochs: 1
  micro_batch_tokens: null
  recompute: null
  loss: default
  advantage_scale: null
  credit: episode
  clip_low: null
  clip_high: null
  max_ratio: 5.0
  max_probability_shift: 0.3
  m2_budget: 0.04
  kl_coef: 0.0
  mask_truncated: false
checkpoint:
  every: 10
  keep: 3
eval:
  every: 20
  tasks: 64
  samples: 1
  temperature: null
