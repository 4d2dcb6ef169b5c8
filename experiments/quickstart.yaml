# SmolLM2-135M-Instruct learns to turn a sentence into a three-field JSON record.
defaults:
  - model: smollm2-135m
  - _self_

run:
  steps: 40

env:
  kind: dataset
  path: data/orders.jsonl
  system: 'Convert the sentence to JSON with the keys "item", "count" and "city". Reply with the JSON only.'
  # Success is judged on the first reward. The others give partial credit, which shows the way there.
  reward: [exact_match, similarity, json_fields]

rollout:
  max_new_tokens: 32

checkpoint:
  every: 20

eval:
  every: 10
  tasks: 100
