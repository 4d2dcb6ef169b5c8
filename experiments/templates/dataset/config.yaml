# Teaches a small model to pick the order number out of a support ticket.
# `rlrollout train config.yaml --dry-run` prints every setting; any can be changed here or as key=value.
run:
  steps: 60

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # a hub name, a folder or an earlier run
  lora: null # or {rank: 16}

env:
  kind: dataset
  path: tasks.csv # a fifth of the prompts are held out for evaluation
  system: Find the order number in the customer's message. Reply with the order number only.
  reward: reward.py:score
  success_threshold: 0.99

rollout:
  max_new_tokens: 16

eval:
  every: 10
  tasks: 64
