# Teaches a small model to look a parcel up, and then to answer from what came back.
# `rlrollout train config.yaml --dry-run` prints every setting; any can be changed here or as key=value.
run:
  steps: 35

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

env:
  kind: python
  target: env.py:Parcels # each task is a seed; env.path would give rows instead
  system: Find the parcel number in the customer's message. Reply with the parcel number only, to look it up.

rollout:
  max_turns: 2
  max_new_tokens: 16

eval:
  every: 10
  tasks: 100
