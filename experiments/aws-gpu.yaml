# Every tier of the AWS tasks, with chaos, for one GPU of 24 GB or more.
model:
  name: Qwen/Qwen2.5-3B-Instruct
  device: cuda
  lora: {rank: 32}

run:
  steps: 300

env:
  kind: aws
  max_output: 800

warm_start:
  demonstrations: {warmup: 50, beginner: 500, intermediate: 40}

rollout:
  groups_per_step: 8
  max_turns: 15
  max_new_tokens: 160
  max_tokens: 6000
  max_staleness: 2

checkpoint:
  every: 25

eval:
  every: 25
  tasks: 300
