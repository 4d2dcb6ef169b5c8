# PPO learns to balance Gymnasium's pole, in a few seconds. An episode succeeds at a return of 475.
run:
  steps: 42

env:
  kind: gymnasium
  name: CartPole-v1

rollout:
  env_steps: 1024

learner:
  lr: 3e-3
  epochs: 8
  schedule: linear

checkpoint:
  every: 0

eval:
  every: 0
