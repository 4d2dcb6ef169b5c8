# SmolLM2-135M-Instruct serves a scripted user, and learns from that user's next message how to begin a reply.
# Add env.method=opd or env.method=combine for the other methods.
defaults:
  - model: smollm2-135m
  - _self_

run:
  steps: 14

env:
  kind: proxy
  judge: scripted/user.py:judge
  client: scripted/user.py:chat
  # Questions that the user never asks, in other words and on other topics
  eval_path: data/questions.jsonl
  reward: scripted/user.py:liked

rollout:
  groups_per_step: 8
  max_new_tokens: 24

checkpoint:
  every: 7

eval:
  every: 0
  tasks: 96
  temperature: 1.0
