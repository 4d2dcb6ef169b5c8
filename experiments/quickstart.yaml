# SmolLM2-135M-Instruct learns to turn a sentence into a three-field JSON record.
defaults:
  - model: smollm2-135m
  - _self_

run:
  steps: 24

env:
  kind: dataset
  path: data/orders.jsonl
  system: 'Convert the sentence to one line of JSON in the form {"item": "...", "count": 0, "city": "..."}'
  # Success is judged on the first reward. The second gives partial credit, which shows the way there.
  reward: [exact_match, similarity]

rollout:
  max_new_tokens: 32

checkpoint:
  every: 12

eval:
  every: 12
  tasks: 100
