# SmolLM2-135M-Instruct learns to carry out cloud tasks of up to five commands, on two cores.
# It is shown single commands, and a few tasks of two or three. RL has to teach it the rest.
defaults:
  - model: smollm2-135m
  - _self_

run:
  steps: 90

env:
  kind: aws
  system: Reply with one aws command.
  chaos: 0 # noticing a silent change is beyond this model
  patience: 1 # in training, an episode ends at its first command that gains nothing
  max_output: 40
  pool_size: 96
  templates:
    # One command
    - list-buckets
    - list-queues
    - create-bucket
    - enable-versioning
    - put-object
    - create-queue
    - create-topic
    - create-user
    - create-group
    - add-user-to-group
    - create-log-group
    - set-log-retention
    - create-log-stream
    - create-secret
    - put-parameter
    - create-repository
    # Two or three
    - versioned-bucket
    - seeded-bucket
    - queue-and-topic
    - short-lived-logs
    - user-with-secret
    - repository-with-parameter
    - team-member
    - service-logs
    - archive-bucket
    - event-plumbing
    - app-settings
    - build-storage
    # Four or five
    - new-colleague
    - audit-trail
    - worker-service
    - static-site
    - message-hub
    - team-workspace
    # Never trained on
    - streamed-logs
    - alerting-basics
    - release-channel

warm_start:
  demonstrations: {warmup: 12, beginner: 280, intermediate: 12}
  epochs: 2

curriculum:
  review_share: 0.25

rollout:
  max_turns: 6
  max_new_tokens: 40
  max_staleness: 2

checkpoint:
  every: 45

eval:
  every: 90
  tasks: 136
