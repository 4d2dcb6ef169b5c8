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
  # Success is judged on the first reward. The others give partial credit, which shows the way there.
  # By similarity alone a wrong count costs so little that some runs settle for copying the 0 above.
  reward: [exact_match, similarity, json_fields]

rollout:
  max_new_tokens: 32

checkpoint:
  every: 12

eval:
  every: 12
  tasks: 100
