# SmolLM2-135M-Instruct learns to carry out cloud tasks of up to three commands, on two cores.
# It is shown single commands, and only six tasks of two or three. RL has to teach it the rest.
defaults:
  - model: smollm2-135m
  - _self_

run:
  steps: 85

env:
  kind: aws
  system: Reply with one aws command.
  chaos: 0 # noticing a silent change is beyond this model
  patience: 1 # in training, an episode ends at its first command that gains nothing
  max_output: 40
  pool_size: 96
  files: [aws-tasks, data/aws-chains.yaml]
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
    - job-runner
    - image-build
    - upload-alerts
    - kept-reports
    - queue-logs
    - logged-secret
    - feature-flag
    - team-storage
    - deploy-account
    - support-desk
    - config-bucket
    - review-team
    # Never trained on
    - streamed-logs
    - alerting-basics
    - release-channel

warm_start:
  demonstrations: {warmup: 12, beginner: 280, intermediate: 6}
  epochs: 2
  rehearse: 2 # without this, it forgets the rarer single commands

curriculum:
  review_share: 0.2

rollout:
  max_turns: 6
  max_new_tokens: 40
  max_staleness: 2

checkpoint:
  every: 45

eval:
  every: 85
  tasks: 160
