# Continuous actions: PPO learns to swing a pendulum up and hold it. At random, the return is about -1200.
run:
  steps: 100

env:
  kind: gymnasium
  name: Pendulum-v1
  success_threshold: -400

rollout:
  env_steps: 2048

learner:
  schedule: linear

control:
  gamma: 0.9
